//! The provider's callbacks: which nodes we take, and compiling each partition.

use std::ffi::c_char;
use std::ptr::null_mut;
use std::sync::Arc;

use super::compute::Kernel;
use super::profiler::Profiler;
use super::session::{Loaded, Session};
use super::{NAME, guard, release};
use crate::error::Result;
use crate::ort::{Api, GraphRef, Logger, NodeRef, Runs, call, sys};

#[repr(C)]
pub struct Provider {
    table: sys::OrtEp,
    api: Api,
    /// An error here, a bad option say, is held back until `compile`. Python answers an error from creating
    /// the provider, or from claiming nodes, by quietly running on the CPU.
    session: Result<Session>,
    runs: Arc<Runs>,
}

impl Provider {
    /// # Safety
    /// `options` must be live, and `logger` must outlive the provider.
    pub unsafe fn new(
        api: Api,
        options: *const sys::OrtSessionOptions,
        logger: *const sys::OrtLogger,
    ) -> Result<Self> {
        // SAFETY: the caller vouches for both.
        let (settings, logger) = unsafe { (api.config_entries(options)?, Logger::new(api, logger)) };
        let table = sys::OrtEp {
            ort_version_supported: sys::ORT_API_VERSION,
            GetName: Some(name),
            GetCapability: Some(capability),
            Compile: Some(compile),
            ReleaseNodeComputeInfos: Some(release_kernels),
            OnRunStart: Some(begin_run),
            OnRunEnd: Some(end_run),
            CreateProfiler: Some(create_profiler),
            ..Default::default()
        };
        let session = Session::new(settings, api, Arc::new(logger));
        // Only a session starts the MLX thread, and a process that never makes one may still fork.
        #[cfg(target_os = "macos")]
        if session.is_ok() {
            super::pressure::watch();
        }
        Ok(Self { table, api, session, runs: Arc::default() })
    }
}

extern "C" fn name(_: *const sys::OrtEp) -> *const c_char {
    NAME.as_ptr()
}

unsafe extern "C" fn capability(
    this: *mut sys::OrtEp,
    graph: *const sys::OrtGraph,
    support: *mut sys::OrtEpGraphSupportInfo,
) -> sys::OrtStatusPtr {
    // SAFETY: `this` is our provider, and the graph lives through the call.
    let (provider, graph) =
        unsafe { (&*this.cast::<Provider>(), GraphRef::new((*this.cast::<Provider>()).api, graph)) };
    guard(provider.api, || {
        let partitions = match &provider.session {
            Ok(session) => session.claim(graph)?,
            Err(_) => graph.copy()?.nodes.first().map(|&node| vec![node]).into_iter().collect(),
        };
        let options = sys::OrtNodeFusionOptions {
            ort_version_supported: sys::ORT_API_VERSION,
            drop_constant_initializers: true,
        };
        for partition in partitions {
            let nodes: Vec<_> = partition.into_iter().map(NodeRef::raw).collect();
            // SAFETY: the nodes are the graph's, and `support` is this call's.
            unsafe {
                call!(
                    provider.api,
                    ep.EpGraphSupportInfo_AddNodesToFuse(support, nodes.as_ptr(), nodes.len(), &options)
                )
            }?;
        }
        Ok(())
    })
}

unsafe extern "C" fn compile(
    this: *mut sys::OrtEp,
    graphs: *mut *const sys::OrtGraph,
    fused_nodes: *mut *const sys::OrtNode,
    count: usize,
    kernels: *mut *mut sys::OrtNodeComputeInfo,
    context_nodes: *mut *mut sys::OrtNode,
) -> sys::OrtStatusPtr {
    // SAFETY: `this` is our provider.
    let Provider { api, session, runs, .. } = unsafe { &*this.cast::<Provider>() };
    guard(*api, || {
        let session = session.as_ref().map_err(Clone::clone)?;
        let load = |index| {
            // SAFETY: both lists have `count` entries, which live through the call.
            let (graph, fused) = unsafe {
                (GraphRef::new(*api, *graphs.add(index)), NodeRef::new(*api, *fused_nodes.add(index)))
            };
            session.load(graph, fused)
        };
        let loaded = (0..count).map(load).collect::<Result<Vec<_>>>()?;
        for (index, Loaded { boundary, small, saved }) in loaded.into_iter().enumerate() {
            let kernel = Kernel::new(*api, boundary, small, runs.clone());
            // SAFETY: both lists have room for `count`.
            unsafe {
                *kernels.add(index) = Box::into_raw(Box::new(kernel)).cast();
                if let Some(node) = saved {
                    *context_nodes.add(index) = node.create(*api)?;
                }
            }
        }
        Ok(())
    })
}

unsafe extern "C" fn begin_run(
    this: *mut sys::OrtEp,
    options: *const sys::OrtRunOptions,
) -> sys::OrtStatusPtr {
    // SAFETY: `this` is our provider, and the options outlive the run, whose end is reported even if it fails.
    unsafe { (*this.cast::<Provider>()).runs.begin(options) };
    null_mut()
}

unsafe extern "C" fn end_run(
    this: *mut sys::OrtEp,
    _: *const sys::OrtRunOptions,
    _: bool,
) -> sys::OrtStatusPtr {
    // SAFETY: `this` is our provider.
    unsafe { (*this.cast::<Provider>()).runs.end() };
    null_mut()
}

unsafe extern "C" fn create_profiler(
    this: *mut sys::OrtEp,
    profiler: *mut *mut sys::OrtEpProfilerImpl,
) -> sys::OrtStatusPtr {
    // SAFETY: `this` is our provider, and `profiler` is writable.
    unsafe { *profiler = Box::into_raw(Box::new(Profiler::new((*this.cast::<Provider>()).api))).cast() };
    null_mut()
}

unsafe extern "C" fn release_kernels(
    _: *mut sys::OrtEp,
    kernels: *mut *mut sys::OrtNodeComputeInfo,
    count: usize,
) {
    for index in 0..count {
        // SAFETY: each of the `count` entries is null or came from `compile`.
        unsafe { release::<Kernel, _>(*kernels.add(index)) };
    }
}
