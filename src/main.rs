fn main() {
    tabletd::main()
}
