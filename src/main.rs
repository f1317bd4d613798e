#[global_allocator]
static ALLOCATOR: tabletd::Allocator = tabletd::Allocator;

fn main() {
    tabletd::main()
}
