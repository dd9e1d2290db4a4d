//! Runs a model on MLX alone, with ones in its float input, and prints the start of its first output.

use std::error::Error;

use ort::session::Session;
use ort::value::Tensor;

const PROVIDER: &str = "MLXExecutionProvider";

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [runtime, provider, model] = &arguments[..] else {
        return Err("usage: run-on-mlx LIBONNXRUNTIME LIBORT_MLX MODEL.onnx".into());
    };
    let environment = ort::init_from(runtime)?.build()?;
    environment.register_ep_library(PROVIDER, provider)?;
    let devices = environment.devices().filter(|device| device.ep().is_ok_and(|name| name == PROVIDER));
    let mut session = Session::builder(&environment)?
        .with_devices(devices, None)?
        .with_disable_cpu_fallback()?
        .commit_from_file(model)?;

    let declared = session.inputs()[0].dtype().tensor_shape().ok_or("the input is no tensor")?;
    let shape: Vec<_> = declared.iter().map(|&dim| usize::try_from(dim).unwrap_or(1)).collect();
    let ones = vec![1f32; shape.iter().product()];
    let outputs = session.run(ort::inputs![Tensor::from_array((shape, ones))?])?;
    let (_, values) = outputs[0].try_extract_tensor::<f32>()?;
    values.iter().take(8).for_each(|value| print!("{value} "));
    println!();
    Ok(())
}
