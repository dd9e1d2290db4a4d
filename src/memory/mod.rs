//! One memory budget for all sessions. To stay inside it, idle sessions give memory back: first what costs
//! least to make again, and the least recently used session first.

mod account;
mod disk;
mod spill;
mod wiring;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

pub use account::{Account, Cache, Split, Tenant};
pub use spill::Shelf;

use crate::error::{Error, Result, ensure};
use crate::mlx;

/// Spare buffers may come to this many times the sessions' working memory, or else to `LEAST_SPARE`.
const SPARE_PER_WORKING_BYTE: usize = 8;
const LEAST_SPARE: usize = 256 << 20;

/// In bytes.
#[derive(Clone, Copy)]
pub struct Budget {
    pub total: usize,
    /// The part that is left to the application.
    pub reserve: usize,
}

/// How much idle sessions give back. Each step includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Step {
    CompiledGraphs,
    Caches,
    Weights,
}

struct Settings {
    default_total: usize,
    /// MLX's own limit on spare buffers, which is small on the CPU.
    most_spare: usize,
    total: AtomicUsize,
    reserve: AtomicUsize,
}

/// Held by whoever takes memory from others, or needs to.
static TURN: Mutex<()> = Mutex::new(());
/// Someone waits for running sessions, so new runs queue behind them.
static CONTENDED: AtomicBool = AtomicBool::new(false);

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn default_reserve(total: usize) -> usize {
    total / 10
}

fn settings() -> Result<&'static Settings> {
    static SETTINGS: OnceLock<Result<Settings>> = OnceLock::new();
    // A forked child may have inherited any of our locks in the locked state.
    mlx::require_own_process()?;
    let read = || {
        let (total, most_spare) = (mlx::recommended_memory()?, mlx::limit_spare_memory(0)?);
        Ok(Settings {
            default_total: total,
            most_spare,
            total: total.into(),
            reserve: default_reserve(total).into(),
        })
    };
    SETTINGS.get_or_init(read).as_ref().map_err(Error::clone)
}

pub fn budget() -> Result<Budget> {
    let settings = settings()?;
    Ok(Budget { total: settings.total.load(Relaxed), reserve: settings.reserve.load(Relaxed) })
}

fn in_use() -> Result<usize> {
    Ok(mlx::active_memory()? + mlx::graph_memory())
}

impl Budget {
    pub fn usable(self) -> usize {
        self.total.saturating_sub(self.reserve)
    }

    fn has_room_for(self, bytes: usize) -> Result<bool> {
        Ok(in_use()?.saturating_add(bytes) <= self.usable())
    }

    /// MLX reuses a spare buffer only for nearly the same size, so changing shapes would otherwise fill all memory.
    fn limit_spare_memory(self, about_to_be_used: usize) -> Result<()> {
        let left = self.usable().saturating_sub(in_use()?);
        let working: usize = account::all().iter().map(|it| it.working_peak()).sum();
        let useful = (SPARE_PER_WORKING_BYTE * working).max(LEAST_SPARE);
        mlx::limit_spare_memory(
            left.saturating_sub(about_to_be_used)
                .min(self.usable() / 4)
                .min(settings()?.most_spare)
                .min(useful),
        )?;
        if mlx::spare_memory()? > left.saturating_sub(about_to_be_used) {
            mlx::release_spare_memory()
        } else {
            Ok(())
        }
    }
}

/// `None` stands for a default. Idle sessions give back at once what no longer fits.
pub fn set_budget(total: Option<usize>, reserve: Option<usize>) -> Result<()> {
    let settings = settings()?;
    let total = total.unwrap_or(settings.default_total);
    let reserve = reserve.unwrap_or(default_reserve(total));
    ensure!(reserve < total, "the reserve is {reserve} bytes, expected less than the budget of {total}");
    let _turn = lock(&TURN);
    settings.total.store(total, Relaxed);
    settings.reserve.store(reserve, Relaxed);
    reclaim(Step::Weights, None, || budget()?.has_room_for(0))?;
    budget()?.limit_spare_memory(0)
}

/// Takes all that idle sessions can give, up to that step.
pub fn release(up_to: Step) -> Result<()> {
    settings()?;
    let _turn = lock(&TURN);
    reclaim(up_to, None, || Ok(false))?.map_or(Ok(()), Err)
}

/// The live sessions, oldest first.
pub fn splits() -> Result<Vec<Split>> {
    settings()?;
    Ok(account::all().iter().map(|account| account.split()).collect())
}

/// Returns why some weights could not be put away, if so. They stay in memory then.
fn reclaim(
    up_to: Step,
    except: Option<&Account>,
    enough: impl Fn() -> Result<bool>,
) -> Result<Option<Error>> {
    let mut others = account::all();
    others.retain(|account| except.is_none_or(|it| !std::ptr::eq(it, Arc::as_ptr(account))));
    others.sort_by_cached_key(|account| account.last_used());
    let mut failure = None;
    for step in [Step::CompiledGraphs, Step::Caches, Step::Weights].into_iter().filter(|&step| step <= up_to)
    {
        for account in &others {
            mlx::release_spare_memory()?;
            if enough()? {
                return Ok(None);
            }
            failure = account.give_back(step).err().or(failure);
        }
    }
    mlx::release_spare_memory().map(|()| failure)
}

/// Frees `needed` bytes or fails, and `wanted` more if idle sessions have them. The caller holds the turn.
fn make_room(asker: &Account, needed: usize, wanted: usize, what: &dyn Fn() -> String) -> Result<()> {
    let (budget, mut failure) = (budget()?, None);
    let mut wait_for_room = || loop {
        // Until new runs queue, one can start between this look and the reclaiming.
        let may_free_more = !CONTENDED.load(Relaxed)
            || account::all().iter().any(|it| !std::ptr::eq(asker, Arc::as_ptr(it)) && it.is_busy());
        failure = reclaim(Step::Weights, Some(asker), || budget.has_room_for(needed + wanted))?;
        let fits = needed == 0 || budget.has_room_for(needed)?;
        if fits || !may_free_more {
            return Ok::<_, Error>(fits);
        }
        CONTENDED.store(true, Relaxed);
        std::thread::sleep(Duration::from_millis(1));
    };
    // Nobody is disturbed for what could not fit even alone.
    let fits = if asker.split().weights + needed <= budget.usable() { wait_for_room() } else { Ok(false) };
    CONTENDED.store(false, Relaxed);
    ensure!(
        fits?,
        "{} does not fit: the memory budget is {} bytes, of which {} are reserved and {} in use{}",
        what(),
        budget.total,
        budget.reserve,
        in_use()?,
        failure.map(|cause| format!(", and {cause}")).unwrap_or_default()
    );
    Ok(())
}
