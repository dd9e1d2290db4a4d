//! Large copies and comparisons, which several threads share. One core cannot keep memory busy, least of all
//! while pages fault in.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::thread;

/// The least that pays for starting a thread.
const SHARE: usize = 1 << 20;
const MOST_THREADS: usize = 4;
/// Work is cut this small, so that the shares come out even.
const PIECE: usize = 256 << 10;

/// A target and a source of the same length.
pub type Pair<'a> = (&'a mut [u8], &'a [u8]);

pub fn copy(pairs: Vec<Pair>) {
    let threads = threads_for(pairs.iter().map(|pair| pair.1.len()).sum());
    if threads < 2 {
        return pairs.into_iter().for_each(|(target, source)| target.copy_from_slice(source));
    }
    let mut pieces: Vec<Pair> = Vec::new();
    for (target, source) in pairs {
        assert_eq!(target.len(), source.len());
        pieces.extend(target.chunks_mut(PIECE).zip(source.chunks(PIECE)));
    }
    share_out(&mut pieces, threads, |(target, source)| target.copy_from_slice(source));
}

/// For each pair, whether both have the same bytes.
pub fn equal(pairs: &[(&[u8], &[u8])]) -> Vec<bool> {
    let verdicts: Vec<_> = pairs.iter().map(|(a, b)| AtomicBool::new(a.len() == b.len())).collect();
    let mut pieces = Vec::new();
    for ((a, b), verdict) in pairs.iter().zip(&verdicts) {
        pieces.extend(a.chunks(PIECE).zip(b.chunks(PIECE)).map(|(a, b)| (a, b, verdict)));
    }
    share_out(&mut pieces, threads_for(pairs.iter().map(|pair| pair.0.len()).sum()), |(a, b, verdict)| {
        if verdict.load(Relaxed) && a != b {
            verdict.store(false, Relaxed);
        }
    });
    verdicts.into_iter().map(AtomicBool::into_inner).collect()
}

fn threads_for(bytes: usize) -> usize {
    static CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
    (bytes / SHARE).min(MOST_THREADS).min(*CORES)
}

fn share_out<Piece: Send>(pieces: &mut [Piece], threads: usize, work_on: impl Fn(&mut Piece) + Sync) {
    if threads < 2 {
        return pieces.iter_mut().for_each(work_on);
    }
    // Each thread keeps to one region, so that they do not wait for the same pages.
    let share = pieces.len().div_ceil(threads).max(1);
    let shares = Mutex::new(pieces.chunks_mut(share));
    let next = || shares.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work = || std::iter::from_fn(next).flatten().for_each(&work_on);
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

    #[test]
    fn every_byte_is_compared() {
        for length in [1, PIECE + 1, 9 * SHARE + 7] {
            let original = vec![7; length];
            for index in [0, length / 2, length - 1] {
                let mut changed = original.clone();
                changed[index] = 8;
                let (same, shorter) = (&original.clone()[..], &original[1..]);
                let pairs = [same, &changed, shorter, same].map(|other| (&original[..], other));
                assert_eq!(equal(&pairs), [true, false, false, true], "byte {index} of {length}");
            }
        }
    }
}
