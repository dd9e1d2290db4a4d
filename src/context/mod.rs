//! EP context models, in which an `EPContext` node stands for each partition. The partition lies in the node,
//! or in a file beside the model.

mod format;

use std::fs::Permissions;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use self::format::Header;
use crate::error::{Error, Result, bail, ensure};
use crate::ir::{Domain, Graph, Node, ValueId, WeightSource};
use crate::ort::{ContextNode, Mapped, NodeRef, PAYLOAD};

const SOURCE: &str = "MLXExecutionProvider";
const FILE_PATH: &str = "ep.context_file_path";
/// Protobuf's limit, less room for the rest of the model.
const MOST_EMBEDDED: usize = 2000 << 20;

/// What a partition is loaded from.
pub struct Source<'a> {
    pub graph: Graph,
    pub weights: &'a dyn WeightSource,
    pub opsets: Vec<(String, i64)>,
}

/// The session's `ep.context_` entries.
pub struct Settings {
    pub saves: bool,
    embeds: bool,
    path: Option<PathBuf>,
}

pub fn is_ours(node: &Node) -> bool {
    node.domain == Domain::Microsoft && node.op == "EPContext" && node.string("source") == Some(SOURCE)
}

impl Settings {
    pub fn new(entries: &[(String, String)]) -> Self {
        let get = |key| entries.iter().find(|it| it.0 == key && !it.1.is_empty()).map(|it| it.1.as_str());
        Self {
            saves: get("ep.context_enable") == Some("1"),
            embeds: get("ep.context_embed_mode") == Some("1"),
            path: get(FILE_PATH).map(PathBuf::from),
        }
    }

    /// `model` is the path of the model being loaded, and `name` that of the node which replaces the partition.
    pub fn save(&self, source: &Source, model: Option<PathBuf>, name: String) -> Result<ContextNode> {
        let Source { graph, weights, opsets } = source;
        let stamp = format!("{:016x}", RandomState::new().hash_one(&name));
        let header = Header::new(stamp.clone(), graph.clone(), opsets.clone(), *weights)?;
        // A model that goes from memory to memory has no folder for a second file.
        let beside = self.path.clone().or(model).filter(|_| !self.embeds);
        let mut payload = Vec::new();
        if let Some(model) = &beside {
            let (stem, number) = (model.file_stem().unwrap_or_default(), name.rsplit(SOURCE).next());
            let file = format!("{}_mlx{}.bin", stem.display(), number.unwrap_or_default());
            write_file(&model.with_file_name(&file), &header, *weights)?;
            payload = file.into();
        } else {
            header.write(*weights, &mut payload)?;
            let size = payload.len();
            ensure!(
                size <= MOST_EMBEDDED,
                "{size} bytes cannot be embedded in a model; set ep.context_embed_mode to 0"
            );
        }
        let names = |ids: &[ValueId]| ids.iter().map(|&id| graph.values[id].name.clone()).collect();
        Ok(ContextNode {
            name,
            inputs: names(&graph.inputs),
            outputs: names(&graph.outputs),
            is_embedded: beside.is_none(),
            texts: vec![(PAYLOAD, payload), ("source", SOURCE.into()), ("notes", stamp.into())],
        })
    }

    /// Calls `load` with what the only node of `outer` stands for.
    pub fn open<T>(
        &self,
        outer: &Graph,
        original: NodeRef,
        model: Option<PathBuf>,
        load: impl FnOnce(Source) -> Result<T>,
    ) -> Result<T> {
        let (node, payload) = (&outer.nodes[0], original.payload()?);
        let at_node = |error: Error| error.at(&outer.label(node));
        let file = (node.int("embed_mode") == Some(0)).then(|| self.locate(&payload, model));
        let file = file.transpose().map_err(at_node)?;
        let in_file =
            |error: Error| at_node(file.iter().fold(error, |error, it| error.at(&it.to_string_lossy())));
        let mapped = file.as_deref().map(Mapped::open).transpose().map_err(in_file)?;
        let (header, weights) = format::read(mapped.as_deref().unwrap_or(&payload)).map_err(in_file)?;
        if node.string("notes") != Some(&header.stamp) {
            return Err(in_file(Error::Invalid(
                "it was written with another model; compile this one again".into(),
            )));
        }
        let graph = with_interface(header.graph, outer).map_err(at_node)?;
        load(Source { graph, weights: &weights, opsets: header.opsets })
    }

    fn locate(&self, payload: &[u8], model: Option<PathBuf>) -> Result<PathBuf> {
        let name = PathBuf::from(&*String::from_utf8_lossy(payload));
        let is_inside = name.components().all(|it| matches!(it, Component::Normal(_) | Component::CurDir));
        ensure!(is_inside, "its file is {name:?}, expected one inside the model's folder");
        match model.or(self.path.clone()) {
            Some(model) => Ok(model.with_file_name(name)),
            None => bail!(
                "its file {name:?} cannot be found for a model in memory; set {FILE_PATH} to the model's path"
            ),
        }
    }
}

/// The old file stays whole until then, and a process that has it mapped keeps it.
fn write_file(path: &Path, header: &Header, weights: &dyn WeightSource) -> Result<()> {
    let failed = |error: std::io::Error| Error::Invalid(error.to_string());
    let write = || {
        let mut new = tempfile::Builder::new();
        new.permissions(Permissions::from_mode(0o666));
        let mut file = new.tempfile_in(path.with_file_name(".")).map_err(failed)?;
        header.write(weights, &mut file)?;
        file.persist(path).map(drop).map_err(|it| failed(it.error))
    };
    write().map_err(|error| error.at(&format!("writing {}", path.display())))
}

/// The node's inputs and outputs match the saved ones by place. ONNX Runtime orders those of `outer` as it likes.
fn with_interface(mut saved: Graph, outer: &Graph) -> Result<Graph> {
    let node = &outer.nodes[0];
    let mut arrange =
        |inner: Vec<ValueId>, given: &[Option<ValueId>], wanted: &[ValueId]| -> Result<Vec<_>> {
            ensure!(
                inner.len() == given.len(),
                "it has {} inputs or outputs, expected {}",
                given.len(),
                inner.len()
            );
            let find = |&value: &ValueId| {
                let (place, outside) = (given.iter().position(|&it| it == Some(value)), &outer.values[value]);
                let id = inner[place.expect("a partition's edges are its node's")];
                ensure!(
                    saved.values[id].ty == outside.ty,
                    "\"{}\" has another type than it was saved with",
                    outside.name
                );
                saved.values[id].name = outside.name.clone();
                Ok(id)
            };
            wanted.iter().map(find).collect()
        };
    let inputs = arrange(std::mem::take(&mut saved.inputs), &node.inputs, &outer.inputs)?;
    let outputs = arrange(std::mem::take(&mut saved.outputs), &node.outputs, &outer.outputs)?;
    ensure!(inputs.len() == node.inputs.len(), "an input is constant or repeated, expected distinct values");
    Ok(Graph { inputs, outputs, ..saved })
}
