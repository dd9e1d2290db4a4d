//! The op registry. Each family file lists its own rows, and one `parse` for each op both decides the
//! claim and yields the lowering, so the two cannot disagree.

mod activation;
mod arithmetic;
mod attention;
mod cast;
mod control;
mod conv;
mod conv_transpose;
mod detection;
mod encoder;
mod experts;
mod filter;
mod fold;
mod functions;
mod gates;
mod gather;
mod generate;
mod group_norm;
mod integer_product;
mod logic;
mod loss;
#[cfg(test)]
mod manual;
mod math;
mod matmul;
mod movement;
mod norm;
mod overflow;
mod pad;
mod pool;
mod quantized;
mod random;
mod ranking;
mod recurrent;
mod reduce;
mod regions;
mod reshape;
mod resize;
mod rotary;
mod sample;
mod scan;
mod scatter;
mod sequence;
mod shares;
mod signal;
mod softmax;
mod stateful;
mod window;

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

pub use attention::SPELLED_MASK_AND_FACTORS;

use crate::error::{Decline, Result, bail, catch_panic};
use crate::ir::{Domain, Graph, Node};
use crate::lowering::{Lowering, Parsed, Reader};

const FAMILIES: &[&[Op]] = &[
    activation::OPS,
    arithmetic::OPS,
    attention::OPS,
    cast::OPS,
    control::OPS,
    conv::OPS,
    conv_transpose::OPS,
    detection::OPS,
    encoder::OPS,
    experts::OPS,
    filter::OPS,
    functions::OPS,
    gates::OPS,
    gather::OPS,
    generate::OPS,
    group_norm::OPS,
    logic::OPS,
    loss::OPS,
    math::OPS,
    matmul::OPS,
    movement::OPS,
    norm::OPS,
    overflow::OPS,
    pad::OPS,
    pool::OPS,
    quantized::OPS,
    random::OPS,
    ranking::OPS,
    recurrent::OPS,
    reduce::OPS,
    regions::OPS,
    reshape::OPS,
    resize::OPS,
    rotary::OPS,
    sample::OPS,
    scan::OPS,
    scatter::OPS,
    sequence::OPS,
    shares::OPS,
    signal::OPS,
    softmax::OPS,
    stateful::OPS,
];

type Parse = fn(&mut Reader) -> Result<Lowering, Decline>;

struct Op {
    domain: &'static Domain,
    name: &'static str,
    /// The opsets in which the forms that `parse` knows first appeared. A newer form is declined.
    versions: RangeInclusive<i32>,
    parse: Parse,
    /// What users should know, for `docs/operators.md`.
    #[cfg_attr(not(test), allow(dead_code))]
    limits: &'static str,
}

const fn onnx(name: &'static str, versions: RangeInclusive<i32>, parse: Parse) -> Op {
    Op { domain: &Domain::Onnx, name, versions, parse, limits: "" }
}

const fn microsoft(name: &'static str, parse: Parse) -> Op {
    Op { domain: &Domain::Microsoft, ..onnx(name, 1..=1, parse) }
}

const fn own(name: &'static str, parse: Parse) -> Op {
    Op { domain: &Domain::Own, ..onnx(name, 1..=1, parse) }
}

const fn fused(name: &'static str, parse: Parse) -> Op {
    Op { domain: &Domain::Fused, ..onnx(name, 1..=1, parse) }
}

impl Op {
    const fn limits(self, limits: &'static str) -> Self {
        Self { limits, ..self }
    }
}

fn all() -> impl Iterator<Item = &'static Op> {
    FAMILIES.iter().copied().flatten()
}

fn find(node: &Node) -> Result<&'static Op, Decline> {
    static BY_NAME: LazyLock<HashMap<&str, Vec<&Op>>> = LazyLock::new(|| {
        let mut by_name: HashMap<_, Vec<_>> = HashMap::new();
        all().for_each(|op| by_name.entry(op.name).or_default().push(op));
        by_name
    });
    let rows = || BY_NAME.get(node.op.as_str()).into_iter().flatten().filter(|op| *op.domain == node.domain);
    match rows().find(|op| op.versions.contains(&node.version)) {
        Some(op) => Ok(op),
        None if rows().next().is_none() => bail!("the op is not supported"),
        None => {
            let known: Vec<_> =
                rows().map(|op| format!("{} to {}", op.versions.start(), op.versions.end())).collect();
            bail!("this form of the op is from opset {}, supported: {}", node.version, known.join(", "))
        }
    }
}

/// The newest form of an op that we support.
pub fn newest_version(domain: &Domain, name: &str) -> i32 {
    all().filter(|op| op.name == name && op.domain == domain).map(|op| *op.versions.end()).max().unwrap_or(0)
}

pub fn parse(graph: &Graph, node: &Node) -> Result<Parsed, Decline> {
    let op = find(node)?;
    // A fault in one `parse` must cost only its node.
    catch_panic(|| {
        let mut reader = Reader::new(graph, node);
        Ok((op.parse)(&mut reader).and_then(|lowering| reader.finish(lowering)))
    })?
}

/// As `parse`, and declines the node if any node in its bodies is declined.
pub fn parse_with_bodies(graph: &Graph, node: &Node) -> Result<Parsed, Decline> {
    let parsed = parse(graph, node)?;
    let mut inner: Vec<_> =
        parsed.bodies.iter().flat_map(|body| body.nodes.iter().map(move |node| (body, node))).collect();
    // Partitions that were already made in a body have a foreign domain, and are not the cause.
    inner.sort_by_key(|(_, node)| matches!(node.domain, Domain::Other(_)));
    for (body, node) in inner {
        parse_with_bodies(body, node)
            .map_err(|reason| Decline(format!("in its body, {}: {reason}", body.label(node))))?;
    }
    Ok(parsed)
}

/// Whether two such nodes with the same inputs always give the same results.
pub fn is_pure(graph: &Graph, node: &Node) -> bool {
    let fresh = |parsed: &Parsed| {
        parsed.operands.iter().any(|it| matches!(it.source, crate::lowering::Source::Fresh(_)))
    };
    parse(graph, node).is_ok_and(|parsed| parsed.bodies.is_empty() && !fresh(&parsed))
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_two_rows_claim_the_same_node() {
        let rows: Vec<_> = super::all().collect();
        for (index, a) in rows.iter().enumerate() {
            for b in rows[..index].iter().filter(|b| (a.domain, a.name) == (b.domain, b.name)) {
                let apart = a.versions.end() < b.versions.start() || b.versions.end() < a.versions.start();
                assert!(apart, "{} is listed twice", a.name);
            }
        }
    }
}
