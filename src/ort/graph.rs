//! Copies ONNX Runtime's graph into our IR.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::path::PathBuf;
use std::sync::Arc;

use super::api::{call, get, list, text};
use super::{Api, PAYLOAD, attribute, c_string, sys, value};
use crate::error::{Error, Result, ensure};

use crate::ir::{
    Attribute, Constant, Domain, Graph, Node, SMALL_TENSOR, TensorView, ValueId, ValueInfo, ValueType,
    WeightId, WeightSource, shape,
};

/// Every stage recurses into bodies, some on a caller's small stack.
const MAX_NESTING: usize = 32;

/// A graph that lives for `'a`, the length of a callback.
#[derive(Clone, Copy)]
pub struct GraphRef<'a> {
    api: Api,
    raw: *const sys::OrtGraph,
    lifetime: PhantomData<&'a ()>,
}

#[derive(Clone, Copy)]
pub struct NodeRef<'a> {
    api: Api,
    raw: *const sys::OrtNode,
    lifetime: PhantomData<&'a ()>,
}

/// Our copy of a graph, which still points into ONNX Runtime's for the large constants.
pub struct GraphCopy<'a> {
    pub graph: Graph,
    /// The original of each of the graph's nodes.
    pub nodes: Vec<NodeRef<'a>>,
    pub weights: Weights<'a>,
    names: HashMap<String, ValueId>,
}

pub struct Weights<'a> {
    api: Api,
    infos: Vec<*const sys::OrtValueInfo>,
    /// External weights lie beside it.
    model: Option<PathBuf>,
    lifetime: PhantomData<&'a ()>,
}

impl<'a> GraphRef<'a> {
    /// # Safety
    /// `raw` must be a graph of that runtime which lives for `'a`.
    pub unsafe fn new(api: Api, raw: *const sys::OrtGraph) -> Self {
        Self { api, raw, lifetime: PhantomData }
    }

    /// `None` for a model in memory.
    pub fn model_path(self) -> Result<Option<PathBuf>> {
        // SAFETY: the graph is live, and the result is null or a C string.
        let path = unsafe { text(get!(self.api, Graph_GetModelPath(self.raw))?) };
        Ok((!path.is_empty()).then(|| path.into()))
    }

    /// The model's path, or else this graph's name.
    pub fn model_name(self) -> Result<String> {
        // SAFETY: the graph is live, and the result is null or a C string.
        let name = unsafe { text(get!(self.api, Graph_GetName(self.raw))?) };
        Ok(self.model_path()?.map_or(name, |it| it.display().to_string()))
    }

    pub fn is_a_body(self) -> Result<bool> {
        // SAFETY: the graph is live.
        unsafe { get!(self.api, Graph_GetParentNode(self.raw)) }.map(|it: *const sys::OrtNode| !it.is_null())
    }

    /// Each domain that the model imports, with its version.
    pub fn opsets(self) -> Result<Vec<(String, i64)>> {
        // SAFETY: the graph is live, both lists have room for `count`, and the domains are its C strings.
        unsafe {
            let count = get!(self.api, Graph_GetNumOperatorSets(self.raw))?;
            let (mut domains, mut versions) = (vec![std::ptr::null(); count], vec![0; count]);
            call!(
                self.api,
                Graph_GetOperatorSets(self.raw, domains.as_mut_ptr(), versions.as_mut_ptr(), count)
            )?;
            Ok(domains.into_iter().map(|it| text(it)).zip(versions).collect())
        }
    }

    /// Whether it is a body of a node that ONNX Runtime has yet to expand, such as `SequenceMap`. The API
    /// shows nothing further out than that node.
    pub fn is_in_a_function(self) -> Result<bool> {
        // SAFETY: the graph is live, and its parent with it.
        unsafe {
            let parent: *const sys::OrtNode = get!(self.api, Graph_GetParentNode(self.raw))?;
            if parent.is_null() {
                return Ok(false);
            }
            let has_kernel = ["If", "Loop", "Scan"]
                .contains(&&*text(get!(self.api, Node_GetOperatorType(parent))?))
                || text(get!(self.api, Node_GetDomain(parent))?) == "com.microsoft";
            Ok(!has_kernel)
        }
    }

    /// For a body: a graph of only the node that holds it, with all that node's bodies.
    pub fn copy_parent(self) -> Result<Option<Graph>> {
        // SAFETY: the graph is live, and its parent with it.
        let parent: *const sys::OrtNode = unsafe { get!(self.api, Graph_GetParentNode(self.raw)) }?;
        if parent.is_null() {
            return Ok(None);
        }
        let mut weights = Weights::new(self.api);
        let mut scope = Scope::new(self.api, &mut weights, 0);
        let node = scope.read_node(parent)?;
        Ok(Some(Graph { nodes: vec![node], ..scope.graph }))
    }

    pub fn copy(self) -> Result<GraphCopy<'a>> {
        let mut weights = Weights { model: self.model_path()?, ..Weights::new(self.api) };
        let mut scope = Scope::new(self.api, &mut weights, 0);
        let nodes = scope.read_graph(self, &[])?;
        let Scope { graph, names, .. } = scope;
        Ok(GraphCopy { graph, nodes, weights, names })
    }
}

impl NodeRef<'_> {
    /// # Safety
    /// `raw` must be a node of that runtime which lives for the chosen lifetime.
    pub unsafe fn new(api: Api, raw: *const sys::OrtNode) -> Self {
        Self { api, raw, lifetime: PhantomData }
    }

    pub fn raw(self) -> *const sys::OrtNode {
        self.raw
    }

    pub fn name(self) -> Result<String> {
        // SAFETY: the node is live, and the name is a C string.
        Ok(unsafe { text(get!(self.api, Node_GetName(self.raw))?) })
    }

    /// Of an `EPContext` node.
    pub fn payload(self) -> Result<Vec<u8>> {
        // SAFETY: the node is live, and its attribute with it.
        unsafe {
            let raw: *const sys::OrtOpAttr =
                get!(self.api, Node_GetAttributeByName(self.raw, c_string(PAYLOAD).as_ptr()))?;
            ensure!(!raw.is_null(), "an EPContext node has no {PAYLOAD}");
            attribute::elements(self.api, raw, sys::ORT_OP_ATTR_STRING)
        }
    }

    /// Whether it was already given to a provider.
    pub fn is_taken(self) -> Result<bool> {
        // SAFETY: the node is live, and the name is null or a C string.
        Ok(!unsafe { text(get!(self.api, Node_GetEpName(self.raw))?) }.is_empty())
    }
}

impl GraphCopy<'_> {
    /// Gives the graph the inputs and outputs of the node that replaces it, which is how runs number them.
    pub fn adopt_interface(&mut self, fused: NodeRef) -> Result<()> {
        let api = fused.api;
        let find = |info| {
            // SAFETY: the value belongs to the live node.
            let name = unsafe { text(get!(api, GetValueInfoName(info))?) };
            self.names
                .get(&name)
                .copied()
                .ok_or_else(|| Error::Internal(format!("the partition has no value \"{name}\"")))
        };
        // SAFETY: the node is live.
        let (inputs, outputs) = unsafe {
            (
                list!(api, Node_GetNumInputs, Node_GetInputs, fused.raw)?,
                list!(api, Node_GetNumOutputs, Node_GetOutputs, fused.raw)?,
            )
        };
        let inputs = inputs.into_iter().map(find).collect::<Result<_>>()?;
        (self.graph.inputs, self.graph.outputs) =
            (inputs, outputs.into_iter().map(find).collect::<Result<_>>()?);
        Ok(())
    }
}

impl Weights<'_> {
    fn new(api: Api) -> Self {
        Self { api, infos: Vec::new(), model: None, lifetime: PhantomData }
    }
}

impl WeightSource for Weights<'_> {
    fn count(&self) -> usize {
        self.infos.len()
    }

    fn weight(&self, id: WeightId) -> Result<TensorView<'_>> {
        // SAFETY: the graph, which owns its initializers, outlives `self`.
        unsafe { value::view(self.api, get!(self.api, ValueInfo_GetInitializerValue(self.infos[id]))?) }
    }

    fn place_on_disk(&self, id: WeightId) -> Result<Option<(PathBuf, u64)>> {
        let core = self.api.core;
        // SAFETY: the graph outlives `self`. The description is null or ours, and is released after it was read.
        unsafe {
            let info: *mut sys::OrtExternalInitializerInfo =
                get!(self.api, ValueInfo_GetExternalInitializerInfo(self.infos[id]))?;
            let getters =
                core.ExternalInitializerInfo_GetFilePath.zip(core.ExternalInitializerInfo_GetFileOffset);
            let place = getters
                .filter(|_| !info.is_null())
                .map(|(name, offset)| (text(name(info)), offset(info) as u64));
            core.ReleaseExternalInitializerInfo.inspect(|release| release(info));
            Ok(place
                .zip(self.model.as_ref())
                .map(|((name, offset), model)| (model.with_file_name(name), offset)))
        }
    }
}

/// The graph being copied. Every raw pointer that reaches its methods belongs to a live `GraphRef<'a>`.
struct Scope<'a, 'w> {
    api: Api,
    graph: Graph,
    names: HashMap<String, ValueId>,
    weights: &'w mut Weights<'a>,
    depth: usize,
}

impl<'a, 'w> Scope<'a, 'w> {
    fn new(api: Api, weights: &'w mut Weights<'a>, depth: usize) -> Self {
        Self { api, graph: Graph::default(), names: HashMap::new(), weights, depth }
    }

    /// `outer` is what the graph may read of the scopes around it.
    fn read_graph(&mut self, graph: GraphRef<'a>, outer: &[ValueInfo]) -> Result<Vec<NodeRef<'a>>> {
        let (api, raw) = (self.api, graph.raw);
        // SAFETY: see the type.
        let (inputs, initializers, nodes, outputs) = unsafe {
            (
                list!(api, Graph_GetNumInputs, Graph_GetInputs, raw)?,
                list!(api, Graph_GetNumInitializers, Graph_GetInitializers, raw)?,
                list!(api, Graph_GetNumNodes, Graph_GetNodes, raw)?,
                list!(api, Graph_GetNumOutputs, Graph_GetOutputs, raw)?,
            )
        };
        self.graph.inputs = self.values(inputs)?.into_iter().flatten().collect();
        self.values(initializers)?;
        for info in outer {
            // The body's own inputs and initializers hide outer values of the same name.
            let id = self.graph.add_value(info.clone());
            self.names.entry(info.name.clone()).or_insert(id);
            if info.constant.is_none() {
                self.graph.inputs.push(id);
            }
        }
        for &node in &nodes {
            let node = self.read_node(node)?;
            self.graph.nodes.push(node);
        }
        self.graph.outputs = self.values(outputs)?.into_iter().flatten().collect();
        Ok(nodes.into_iter().map(|raw| NodeRef { api, raw, lifetime: PhantomData }).collect())
    }

    fn read_node(&mut self, raw: *const sys::OrtNode) -> Result<Node> {
        let api = self.api;
        // SAFETY: see the type.
        unsafe {
            let domain = match text(get!(api, Node_GetDomain(raw))?).as_str() {
                "" | "ai.onnx" => Domain::Onnx,
                "com.microsoft" => Domain::Microsoft,
                "ort_mlx" => Domain::Own,
                other => Domain::Other(other.into()),
            };
            let inputs = self.values(list!(api, Node_GetNumInputs, Node_GetInputs, raw)?)?;
            let implicit =
                self.values(list!(api, Node_GetNumImplicitInputs, Node_GetImplicitInputs, raw)?)?;
            let implicit: Vec<_> = implicit.into_iter().flatten().collect();
            let mut attributes = self.read_bodies(raw, &implicit)?;
            for attribute in list!(api, Node_GetNumAttributes, Node_GetAttributes, raw)? {
                attributes.extend(attribute::read(api, attribute)?);
            }
            Ok(Node {
                name: text(get!(api, Node_GetName(raw))?),
                domain,
                op: text(get!(api, Node_GetOperatorType(raw))?),
                version: get!(api, Node_GetSinceVersion(raw))?,
                inputs,
                outputs: self.values(list!(api, Node_GetNumOutputs, Node_GetOutputs, raw)?)?,
                captures: implicit
                    .into_iter()
                    .filter(|&value| self.graph.values[value].constant.is_none())
                    .collect(),
                attributes,
                provisional: false,
            })
        }
    }

    fn read_bodies(
        &mut self,
        node: *const sys::OrtNode,
        implicit: &[ValueId],
    ) -> Result<Vec<(String, Attribute)>> {
        // SAFETY: see the type.
        let count: usize = unsafe { get!(self.api, Node_GetNumSubgraphs(node)) }?;
        if count == 0 {
            return Ok(Vec::new());
        }
        ensure!(self.depth < MAX_NESTING, "control flow is nested more than {MAX_NESTING} deep");
        let (mut graphs, mut names) = (vec![std::ptr::null(); count], vec![std::ptr::null(); count]);
        // SAFETY: see the type; both lists have room for `count`.
        unsafe { call!(self.api, Node_GetSubgraphs(node, graphs.as_mut_ptr(), count, names.as_mut_ptr())) }?;
        let outer: Vec<_> = implicit.iter().map(|&value| self.graph.values[value].clone()).collect();
        let read = |(raw, name)| {
            let mut body = Scope::new(self.api, self.weights, self.depth + 1);
            body.read_graph(GraphRef { api: self.api, raw, lifetime: PhantomData }, &outer)?;
            // SAFETY: the name is a C string of the live node.
            Ok((unsafe { text(name) }, Attribute::Graph(Arc::new(body.graph))))
        };
        graphs.into_iter().zip(names).map(read).collect()
    }

    fn values(&mut self, infos: Vec<*const sys::OrtValueInfo>) -> Result<Vec<Option<ValueId>>> {
        infos.into_iter().map(|info| (!info.is_null()).then(|| self.value(info)).transpose()).collect()
    }

    fn value(&mut self, raw: *const sys::OrtValueInfo) -> Result<ValueId> {
        let api = self.api;
        // SAFETY: see the type.
        let name = unsafe { text(get!(api, GetValueInfoName(raw))?) };
        if let Some(&known) = self.names.get(&name) {
            return Ok(known);
        }
        // SAFETY: see the type.
        let ((ty, shape), is_constant) = unsafe {
            (
                value::describe(api, get!(api, GetValueInfoTypeInfo(raw)).unwrap_or_default())?,
                get!(api, ValueInfo_IsConstantInitializer(raw))?,
            )
        };
        let mut info = ValueInfo { name: name.clone(), ty, shape, constant: None };
        if is_constant && matches!(ty, ValueType::Tensor(_)) {
            self.read_constant(raw, &mut info)?;
        }
        let id = self.graph.add_value(info);
        self.names.insert(name, id);
        Ok(id)
    }

    fn read_constant(&mut self, raw: *const sys::OrtValueInfo, info: &mut ValueInfo) -> Result<()> {
        self.weights.infos.push(raw);
        let id = self.weights.infos.len() - 1;
        info.constant = Some(Constant::Weight(id));
        // Asking for a weight maps its file, so go by the declared shape where there is one.
        if info.fixed_shape().is_none_or(|dims| shape::size(&dims).is_ok_and(|size| size <= SMALL_TENSOR)) {
            let tensor = self.weights.weight(id)?;
            info.shape = Some(tensor.shape().iter().copied().map(Some).collect());
            if tensor.size() <= SMALL_TENSOR {
                info.constant = Some(Constant::Small(tensor.to_shared()));
            }
        }
        Ok(())
    }
}
