//! Keeps resident memory close to what is in use. Allocators hold on to what is freed, for each thread apart, so a few
//! large rows would otherwise stay resident many times over.

use std::alloc::{GlobalAlloc, Layout, System};
use std::time::Duration;

use mimalloc::MiMalloc;

/// mimalloc keeps blocks in pages that belong to a thread. For larger ones, a hundred threads would hold too much.
const MIMALLOC_BYTES_MAX: usize = 16 << 10;
/// From this size on, an allocation is mapped by itself, and goes back to the system when it is freed.
const MAPPED_BYTES: usize = 1 << 20;
/// `mi_option_purge_delay`, which the bindings do not name. Its default is a second.
const PURGE_DELAY: libmimalloc_sys::mi_option_t = 15;
const PURGE_DELAY_MS: libc::c_long = 10;
/// What is given back must be faulted in again, so a larger budget waits a second longer for each of these.
const BUDGET_BYTES_PER_SECOND: usize = 256 << 20;
const TRIM_SECONDS_MAX: usize = 8;
/// Each of the C library's arenas keeps free memory that only its own threads can use.
const BUDGET_BYTES_PER_ARENA: usize = 128 << 20;

/// mimalloc, but for large allocations. Those go to the C library, as RocksDB's do.
pub struct Allocator;

fn owner(size_bytes: usize) -> &'static dyn GlobalAlloc {
    if size_bytes < MIMALLOC_BYTES_MAX { &MiMalloc } else { &System }
}

// SAFETY: a block's size says which allocator made it, and every call goes to that one.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        unsafe { owner(layout.size()).alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        unsafe { owner(layout.size()).alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        unsafe { owner(layout.size()).dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size_bytes: usize) -> *mut u8 {
        unsafe {
            if (layout.size() < MIMALLOC_BYTES_MAX) == (size_bytes < MIMALLOC_BYTES_MAX) {
                return owner(size_bytes).realloc(block, layout, size_bytes);
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size_bytes, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size().min(size_bytes));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}

/// To be called before threads are started, since glibc settles on a limit once it has a few arenas.
pub fn limit_arenas(budget_bytes: usize) {
    let glibc_default = 8 * super::cores();
    // SAFETY: it may be called at any time.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, (budget_bytes / BUDGET_BYTES_PER_ARENA).clamp(2, glibc_default) as i32) };
}

/// Has both allocators give back what is freed, for as long as it runs.
pub async fn give_back_freed_memory(budget_bytes: usize) {
    let seconds = (budget_bytes / BUDGET_BYTES_PER_SECOND).clamp(1, TRIM_SECONDS_MAX);
    // SAFETY: these may be called at any time. Setting the threshold also stops glibc from raising it.
    unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, MAPPED_BYTES as i32) };
    unsafe { libc::mallopt(libc::M_TRIM_THRESHOLD, (2 * seconds * MAPPED_BYTES) as i32) };
    unsafe { libmimalloc_sys::mi_option_set(PURGE_DELAY, PURGE_DELAY_MS) };
    while tokio::task::spawn_blocking(|| unsafe { libc::malloc_trim(0) }).await.is_ok() {
        tokio::time::sleep(Duration::from_secs(seconds as u64)).await;
    }
}

pub fn resident_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next()?.parse::<u64>().ok());
    kibibytes.unwrap_or(0) << 10
}
