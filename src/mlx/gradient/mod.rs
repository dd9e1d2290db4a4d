//! Reverse-mode gradients of whatever graph is built meanwhile.
//!
//! The forward graph is that of inference. Its primitives that depend on a source are noted on a trail, before any
//! evaluation drops them, and the trail is then walked back. A *slope* is the loss's gradient by an array.

mod maker;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use self::maker::{Maker, id};
use super::Array;
use crate::error::{Error, Result};
use crate::ir::DType;

/// From the slope of a result, those of its first inputs. The later ones have none.
type Rule = Box<dyn Fn(&Array) -> Result<Vec<Array>>>;

enum Backward {
    Mlx(Maker),
    Own(Rule),
}

struct Entry {
    backward: Backward,
    inputs: Vec<Array>,
    outputs: Vec<Array>,
    /// Of the model's node.
    label: Arc<str>,
}

#[derive(Default)]
struct Trail {
    entries: Vec<Entry>,
    /// Held, so that no id comes twice.
    seen: HashMap<usize, Array>,
    /// Those among them that depend on a source.
    active: HashSet<usize>,
    slopes: HashMap<usize, Array>,
    label: Arc<str>,
    composes_attention: bool,
}

thread_local! {
    static OPEN: RefCell<Option<Trail>> = const { RefCell::new(None) };
}

/// While it lives, this thread's graphs are noted. It must be dropped before they are evaluated, or they keep
/// every intermediate.
pub struct Recording(());

pub fn is_recording() -> bool {
    OPEN.with_borrow(Option::is_some)
}

/// For timing what our kernel for attention's gradient is up against.
pub fn composes_attention() -> bool {
    OPEN.with_borrow(|open| open.as_ref().is_some_and(|it| it.composes_attention))
}

fn with_trail<T: Default>(work: impl FnOnce(&mut Trail) -> Result<T>) -> Result<T> {
    OPEN.with_borrow_mut(|open| open.as_mut().map_or(Ok(T::default()), work))
}

/// Errors in the gradient of what is noted from now on name that node.
pub fn begin_node(label: &Arc<str>) {
    OPEN.with_borrow_mut(|open| open.iter_mut().for_each(|it| it.label = label.clone()));
}

/// Returns whether any of them depends on a source.
pub fn note<'a>(arrays: impl IntoIterator<Item = &'a Array>) -> Result<bool> {
    with_trail(|trail| arrays.into_iter().try_fold(false, |any, it| Ok(trail.note(it)? | any)))
}

impl Array {
    /// Gives the array, which was just made from `inputs`, a rule in place of those of its primitives.
    pub fn with_gradient(
        self,
        inputs: &[&Self],
        rule: impl Fn(&Self) -> Result<Vec<Self>> + 'static,
    ) -> Result<Self> {
        if note(inputs.iter().copied())? && !self.is_empty() {
            // A shortcut round a view would go round the rule.
            self.forget_origin();
            let (inputs, backward) =
                (inputs.iter().map(|&it| it.clone()).collect(), Backward::Own(Box::new(rule)));
            with_trail(|trail| Ok(trail.add(backward, inputs, vec![self.clone()])))?;
        }
        Ok(self)
    }
}

impl Trail {
    /// Each primitive comes after its inputs. There is no recursion, since a graph can be very deep.
    fn note(&mut self, array: &Array) -> Result<bool> {
        let mut path = vec![(array.clone(), None)];
        while let Some((next, opened)) = path.pop() {
            match opened {
                _ if self.seen.contains_key(&id(&next)) => {}
                Some((maker, inputs, outputs)) => drop(self.add(Backward::Mlx(maker), inputs, outputs)),
                None => match Maker::of(&next)? {
                    Some(made) => {
                        let inputs = made.1.clone();
                        path.push((next, Some(made)));
                        path.extend(inputs.into_iter().rev().map(|it| (it, None)));
                    }
                    None => drop(self.seen.insert(id(&next), next)),
                },
            }
        }
        Ok(self.active.contains(&id(array)))
    }

    /// Returns whether it depends on a source.
    fn add(&mut self, backward: Backward, inputs: Vec<Array>, outputs: Vec<Array>) -> bool {
        let is_new = self.seen.insert(id(&outputs[0]), outputs[0].clone()).is_none();
        self.seen.extend(outputs[1..].iter().map(|it| (id(it), it.clone())));
        let has_slope = outputs[0].dtype().is_float() || outputs[0].dtype() == DType::Complex64;
        let is_flat = matches!(&backward, Backward::Mlx(maker) if maker.is_flat());
        let is_active =
            is_new && has_slope && !is_flat && inputs.iter().any(|it| self.active.contains(&id(it)));
        if is_active {
            self.active.extend(outputs.iter().map(id));
            self.entries.push(Entry { backward, inputs, outputs, label: self.label.clone() });
        }
        is_active
    }

    fn add_slope(&mut self, of: &Array, slope: &Array) -> Result<()> {
        let slope = slope.cast(of.dtype())?;
        let sum = self.slopes.remove(&id(of)).map_or(Ok(slope.clone()), |it| it.add(&slope))?;
        self.slopes.insert(id(of), sum);
        Ok(())
    }

    fn step_back(&mut self, Entry { backward, inputs, outputs, .. }: &Entry) -> Result<()> {
        let slopes: Vec<_> = outputs.iter().map(|it| self.slopes.remove(&id(it))).collect();
        if slopes.iter().all(Option::is_none) {
            return Ok(());
        }
        let or_zeros = |(slope, of): (Option<Array>, &Array)| {
            slope.map_or_else(|| Array::zeros(of.shape(), of.dtype()), Ok)
        };
        let slopes = slopes.into_iter().zip(outputs).map(or_zeros).collect::<Result<Vec<_>>>()?;
        let wanted: Vec<_> = (0..inputs.len()).filter(|&at| self.active.contains(&id(&inputs[at]))).collect();
        let results = match backward {
            Backward::Mlx(maker) => maker.gradients(inputs, outputs, &slopes, &wanted)?,
            Backward::Own(rule) => {
                let all = rule(&slopes[0])?;
                let picked: Option<_> = wanted.iter().map(|&at| all.get(at).cloned()).collect();
                picked.ok_or_else(|| Error::Invalid("there is none by that input".into()))?
            }
        };
        wanted.iter().zip(results).try_for_each(|(&at, slope)| self.add_slope(&inputs[at], &slope))
    }
}

impl Recording {
    pub fn new<'a>(sources: impl IntoIterator<Item = &'a Array>, composes_attention: bool) -> Self {
        let mut trail = Trail { composes_attention, ..Trail::default() };
        for source in sources {
            source.forget_origin();
            trail.seen.insert(id(source), source.clone());
            trail.active.insert(id(source));
        }
        OPEN.set(Some(trail));
        Self(())
    }

    /// Notes the array, and returns the place on the trail after it.
    pub fn mark(&self, array: &Array) -> Result<usize> {
        array.forget_origin();
        with_trail(|trail| trail.note(array).map(|_| trail.entries.len()))
    }

    /// Carries the slope of `result` back to the arrays that were there at `mark`, and forgets the trail since.
    pub fn go_back(&self, result: &Array, slope: &Array, mark: usize) -> Result<()> {
        note([result])?;
        // The rules build ordinary graphs, with our kernels.
        let mut trail = OPEN.take().expect("a recording is open");
        trail.add_slope(result, slope)?;
        for entry in trail.entries.split_off(mark).iter().rev() {
            trail.step_back(entry).map_err(|error| error.at("its gradient").at(&entry.label))?;
        }
        OPEN.set(Some(trail));
        Ok(())
    }

    pub fn take_slope(&self, of: &Array) -> Result<Array> {
        let slope = with_trail(|trail| Ok(trail.slopes.remove(&id(of))))?;
        slope.map_or_else(|| Array::zeros(of.shape(), of.dtype()), Ok)
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        OPEN.take();
    }
}
