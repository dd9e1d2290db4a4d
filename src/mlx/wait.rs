//! How a caller waits for the MLX thread. Sleeping and waking can take a tenth of a short run.

use std::cell::Cell;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

/// A longer wait gains too little from spinning.
const SHORT: Duration = Duration::from_millis(10);
/// With fewer, spinning would take a core from MLX's threads.
const FEWEST_CORES: usize = 4;

#[derive(Debug, Clone, Copy)]
pub enum Wait {
    Asleep,
    /// Spins if this thread's last such wait was short, and no other thread spins.
    AwakeIfShort,
}

thread_local! {
    static WAS_SHORT: Cell<bool> = const { Cell::new(false) };
}

impl Wait {
    /// `None` if the sender is gone.
    pub(super) fn receive<T>(self, from: &Receiver<T>) -> Option<T> {
        static HAS_A_FREE_CORE: LazyLock<bool> =
            LazyLock::new(|| std::thread::available_parallelism().is_ok_and(|it| it.get() >= FEWEST_CORES));

        if matches!(self, Self::Asleep) || !*HAS_A_FREE_CORE {
            return from.recv().ok();
        }
        let start = Instant::now();
        let answer =
            WAS_SHORT.get().then(|| spin(from, start + SHORT)).flatten().or_else(|| from.recv().ok());
        WAS_SHORT.set(start.elapsed() < SHORT);
        answer
    }
}

fn spin<T>(from: &Receiver<T>, until: Instant) -> Option<T> {
    static TURN: Mutex<()> = Mutex::new(());

    let _turn = TURN.try_lock().ok()?;
    loop {
        match from.try_recv() {
            Err(TryRecvError::Empty) if Instant::now() < until => std::hint::spin_loop(),
            other => return other.ok(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn spinning_ends_with_an_answer_the_deadline_or_the_sender() {
        let (sender, receiver) = channel();
        let much_later = Instant::now() + Duration::from_secs(3600);
        assert_eq!(spin(&receiver, Instant::now() + SHORT), None);
        std::thread::spawn(move || {
            std::thread::sleep(SHORT);
            sender.send(7)
        });
        assert_eq!([spin(&receiver, much_later), spin(&receiver, much_later)], [Some(7), None]);
    }
}
