//! Reverse-mode gradients of whatever graph is built meanwhile.
//!
//! The forward graph is that of inference. Its primitives that depend on a source are noted on a trail, before any
//! evaluation drops them, and the trail is then walked back. A *slope* is the loss's gradient by an array.

mod backward;
mod maker;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use self::maker::{Maker, id};
use super::Array;
use crate::error::Result;
use crate::ir::DType;

/// From the inputs, the result and its slope: the slopes of the first inputs. The later ones have none.
type Rule = Box<dyn Fn(&[Array], &Array, &Array) -> Result<Vec<Array>>>;

enum Backward {
    Mlx(Maker),
    /// It follows the entries of its primitives, and takes the slope away from them.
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
    /// By id, with their places in order. They are held, so that no id comes twice.
    seen: HashMap<usize, (usize, Array)>,
    /// Those among them that depend on a source.
    active: HashSet<usize>,
    /// By the order in which their arrays were seen, so that every process builds the same graph.
    slopes: BTreeMap<usize, Array>,
    label: Arc<str>,
    settings: Settings,
}

#[derive(Clone, Copy, Default, serde::Deserialize)]
pub struct Settings {
    /// A forward pass whose results add up to more is done again in parts, so that few are held at once.
    pub kept_bytes: usize,
    /// For timing what our kernel for attention's gradient is up against.
    pub composes_attention: bool,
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

pub fn composes_attention() -> bool {
    OPEN.with_borrow(|open| open.as_ref().is_some_and(|it| it.settings.composes_attention))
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
        rule: impl Fn(&[Self], &Self, &Self) -> Result<Vec<Self>> + 'static,
    ) -> Result<Self> {
        if note([&self])? {
            // An input that is a view may have been passed by, on a shortcut to its source.
            note(inputs.iter().copied())?;
            // A shortcut round a view would go round the rule.
            self.forget_origin();
            let (inputs, outputs) = (inputs.iter().map(|&it| it.clone()).collect(), vec![self.clone()]);
            let backward = Backward::Own(Box::new(rule));
            let add = |it: &mut Trail| {
                it.entries.push(Entry { backward, inputs, outputs, label: it.label.clone() })
            };
            OPEN.with_borrow_mut(|open| open.as_mut().map(add));
        }
        Ok(self)
    }
}

impl Trail {
    /// Each primitive comes after its inputs. There is no recursion, since a graph can be very deep.
    fn note(&mut self, array: &Array) -> Result<bool> {
        let mut path = vec![(array.clone(), None::<(Maker, [Vec<Array>; 2])>)];
        while let Some((next, opened)) = path.pop() {
            match opened {
                _ if self.seen.contains_key(&id(&next)) => {}
                Some((maker, [inputs, outputs])) => self.add(maker, inputs, outputs),
                None => match Maker::of(&next)? {
                    Some(made) => {
                        let inputs = made.1[0].clone();
                        path.push((next, Some(made)));
                        path.extend(inputs.into_iter().rev().map(|it| (it, None)));
                    }
                    None => self.see(&next),
                },
            }
        }
        Ok(self.active.contains(&id(array)))
    }

    fn see(&mut self, array: &Array) {
        let place = self.seen.len();
        self.seen.entry(id(array)).or_insert((place, array.clone()));
    }

    fn take_slope(&mut self, of: &Array) -> Option<Array> {
        self.slopes.remove(&self.seen.get(&id(of))?.0)
    }

    fn add(&mut self, maker: Maker, inputs: Vec<Array>, outputs: Vec<Array>) {
        outputs.iter().for_each(|it| self.see(it));
        let has_slope = outputs[0].dtype().is_float() || outputs[0].dtype() == DType::Complex64;
        if has_slope && !maker.is_flat() && inputs.iter().any(|it| self.active.contains(&id(it))) {
            self.active.extend(outputs.iter().map(id));
            self.entries.push(Entry {
                backward: Backward::Mlx(maker),
                inputs,
                outputs,
                label: self.label.clone(),
            });
        }
    }
}

impl Recording {
    pub fn new<'a>(sources: impl IntoIterator<Item = &'a Array>, settings: Settings) -> Self {
        let mut trail = Trail { settings, ..Trail::default() };
        for source in sources {
            source.forget_origin();
            trail.see(source);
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
        trail.go_back(result, slope, mark)?;
        OPEN.set(Some(trail));
        Ok(())
    }

    pub fn take_slope(&self, of: &Array) -> Result<Array> {
        let slope = with_trail(|trail| Ok(trail.take_slope(of)))?;
        slope.map_or_else(|| Array::zeros(of.shape(), of.dtype()), Ok)
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        OPEN.take();
    }
}
