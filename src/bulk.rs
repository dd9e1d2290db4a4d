//! Large copies, which several threads share. One core cannot keep memory busy, least of all while pages fault in.

use std::sync::{LazyLock, Mutex, PoisonError};
use std::thread;

/// The least that pays for starting a thread.
pub const SHARE: usize = 2 << 20;
const MOST_THREADS: usize = 4;

pub fn copy(target: &mut [u8], source: &[u8]) {
    static CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
    let threads = (source.len() / SHARE).min(MOST_THREADS);
    if threads < 2 || *CORES < 2 {
        return target.copy_from_slice(source);
    }
    assert_eq!(target.len(), source.len());
    let threads = threads.min(*CORES);
    let share = source.len().div_ceil(threads);
    let shares = Mutex::new(target.chunks_mut(share).zip(source.chunks(share)));
    let next = || shares.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work = || std::iter::from_fn(next).for_each(|(target, source)| target.copy_from_slice(source));
    thread::scope(|scope| {
        for _ in 1..threads {
            // The others take the share of a thread that cannot start.
            drop(thread::Builder::new().spawn_scoped(scope, work));
        }
        work();
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_arrives() {
        for length in [0, 2 * SHARE - 1, 2 * SHARE, 3 * SHARE + 1, 9 * SHARE + 7] {
            let source: Vec<_> = (0..length).map(|index| (index % 251) as u8 + 1).collect();
            let mut target = vec![0; length];
            copy(&mut target, &source);
            assert!(target == source, "{length} bytes");
        }
    }
}
