//! Room on disk. All sessions share one file, since macOS lets a process open only 256 by default.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, Weak};

use super::lock;

/// Only whole blocks can be given back, and no file system's are larger.
const BLOCK: u64 = 64 << 10;

/// It has no name, so it is private. It closes with its last extent.
struct Store {
    file: File,
    /// Where each extent begins and ends.
    taken: Mutex<BTreeMap<u64, u64>>,
    process: u32,
}

/// A part of the file, given back when it is dropped.
pub struct Extent {
    store: Arc<Store>,
    start: u64,
}

fn store() -> io::Result<Arc<Store>> {
    static OPEN: Mutex<Weak<Store>> = Mutex::new(Weak::new());
    let mut open = lock(&OPEN);
    if let Some(store) = open.upgrade() {
        return Ok(store);
    }
    let store =
        Arc::new(Store { file: tempfile::tempfile()?, taken: Mutex::default(), process: std::process::id() });
    *open = Arc::downgrade(&store);
    Ok(store)
}

impl Extent {
    /// Takes the first gap that is long enough.
    pub fn reserve(bytes: usize) -> io::Result<Self> {
        let (store, length) = (store()?, (bytes as u64).max(1).next_multiple_of(BLOCK));
        let mut taken = lock(&store.taken);
        let start =
            taken.iter().fold(0, |start, (&next, &end)| if start + length <= next { start } else { end });
        taken.insert(start, start + length);
        drop(taken);
        Ok(Self { store, start })
    }

    pub fn write(&self, bytes: &[u8], at: usize) -> io::Result<()> {
        self.store.file.write_all_at(bytes, self.start + at as u64)
    }

    /// Some file systems report a full disk only now.
    pub fn sync(&self) -> io::Result<()> {
        self.store.file.sync_data()
    }

    pub fn read(&self, bytes: &mut [u8], at: usize) -> io::Result<()> {
        self.store.file.read_exact_at(bytes, self.start + at as u64)
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        // A forked child shares the file with its parent, which still needs all of it.
        if self.store.process == std::process::id() {
            let mut taken = lock(&self.store.taken);
            if let Some(end) = taken.remove(&self.start) {
                punch_hole(&self.store.file, self.start as i64, (end - self.start) as i64);
            }
        }
    }
}

/// Where this fails, the blocks stay until another extent takes them or the file closes.
#[allow(unsafe_code)]
fn punch_hole(file: &File, offset: i64, length: i64) {
    #[cfg(target_os = "macos")]
    // SAFETY: the descriptor is open, and the request lives through the call.
    unsafe {
        let hole = libc::fpunchhole_t { fp_flags: 0, reserved: 0, fp_offset: offset, fp_length: length };
        libc::fcntl(file.as_raw_fd(), libc::F_PUNCHHOLE, &hole);
    }
    #[cfg(not(target_os = "macos"))]
    // SAFETY: the descriptor is open.
    unsafe {
        libc::fallocate(
            file.as_raw_fd(),
            libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE,
            offset,
            length,
        );
    }
}
