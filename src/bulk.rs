//! Large copies, which several threads share. One core cannot keep memory busy, least of all while pages fault in.

use std::sync::{LazyLock, Mutex, PoisonError};
use std::thread;

/// The least that pays for starting a thread.
const SHARE: usize = 1 << 20;
const MOST_THREADS: usize = 4;
/// Copies are cut this small, so that the shares come out even.
const PIECE: usize = 256 << 10;

/// A target and a source of the same length.
pub type Pair<'a> = (&'a mut [u8], &'a [u8]);

pub fn copy(pairs: Vec<Pair>) {
    static CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
    let threads =
        (pairs.iter().map(|pair| pair.1.len()).sum::<usize>() / SHARE).min(MOST_THREADS).min(*CORES);
    if threads < 2 {
        return pairs.into_iter().for_each(|(target, source)| target.copy_from_slice(source));
    }
    let mut pieces: Vec<Pair> = Vec::new();
    for (target, source) in pairs {
        assert_eq!(target.len(), source.len());
        pieces.extend(target.chunks_mut(PIECE).zip(source.chunks(PIECE)));
    }
    // Each thread keeps to one region, so that they do not wait for the same pages.
    let share = pieces.len().div_ceil(threads);
    let shares = Mutex::new(pieces.chunks_mut(share));
    let next = || shares.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work =
        || std::iter::from_fn(next).flatten().for_each(|(target, source)| target.copy_from_slice(source));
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
            let (cut, empty) = (length / 3, &mut [][..]);
            let (head, tail) = target.split_at_mut(cut);
            copy(vec![(head, &source[..cut]), (empty, &[]), (tail, &source[cut..])]);
            assert!(target == source, "{length} bytes");
        }
    }
}
