//! Makes an `EPContext` node, and maps the file that one names.

use std::ffi::{CString, c_char, c_void};
use std::fs::File;
use std::ops::Deref;
use std::path::Path;

use memmap2::Mmap;

use super::api::{c_string, get};
use super::{Api, sys};
use crate::error::{Error, Result};

/// The attribute with the partition's bytes, or the name of its file.
pub const PAYLOAD: &str = "ep_cache_context";

pub struct ContextNode {
    pub name: String,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub is_embedded: bool,
    /// Its string attributes.
    pub texts: Vec<(&'static str, Vec<u8>)>,
}

impl ContextNode {
    /// The result is for ONNX Runtime to own.
    pub fn create(&self, api: Api) -> Result<*mut sys::OrtNode> {
        let names = [&self.inputs, &self.outputs].map(|all| all.iter().map(|it| c_string(it)).collect());
        let [inputs, outputs]: [Vec<*const c_char>; 2] =
            names.each_ref().map(|all: &Vec<CString>| all.iter().map(|it| it.as_ptr()).collect());
        let (mode, mut node) = (i64::from(self.is_embedded), std::ptr::null_mut());
        // SAFETY: each list has the length that is given with it, and ONNX Runtime copies all but the attributes,
        // which it takes.
        unsafe {
            let attribute = |name, data: *const c_void, length: usize, kind| {
                get!(api, CreateOpAttr(c_string(name).as_ptr(), data, length as i32, kind))
            };
            let mut attributes =
                vec![attribute("embed_mode", (&raw const mode).cast(), 1, sys::ORT_OP_ATTR_INT)?];
            for (name, text) in &self.texts {
                attributes.push(attribute(name, text.as_ptr().cast(), text.len(), sys::ORT_OP_ATTR_STRING)?);
            }
            let create = api.core.GetModelEditorApi.and_then(|get| get().as_ref()?.CreateNode);
            api.check(create.ok_or_else(|| Error::Ort("this build cannot write models".into()))?(
                c"EPContext".as_ptr(),
                c"com.microsoft".as_ptr(),
                c_string(&self.name).as_ptr(),
                inputs.as_ptr(),
                inputs.len(),
                outputs.as_ptr(),
                outputs.len(),
                attributes.as_mut_ptr(),
                attributes.len(),
                &mut node,
            ))?;
        }
        Ok(node)
    }
}

pub struct Mapped(Mmap);

impl Mapped {
    pub fn open(path: &Path) -> Result<Self> {
        // SAFETY: we replace such files and never change one, and map it only while loading.
        let mapped = File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
        mapped.map(Self).map_err(|error| Error::Invalid(error.to_string()))
    }
}

impl Deref for Mapped {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}
