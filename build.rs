//! Fetches MLX and ONNX Runtime's headers, builds mlx-c and writes the bindings to both C APIs.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;

/// The folder beside our library that holds the private copy of MLX.
const RUNTIME_FOLDER: &str = "ort_mlx.libs";

fn main() {
    for path in ["build.rs", "vendor", "include", "src/mlx/cpp"] {
        println!("cargo::rerun-if-changed={path}");
    }
    for name in ["MLX_DIR", "ORT_INCLUDE_DIR", "ORT_MLX_MACOS"] {
        println!("cargo::rerun-if-env-changed={name}");
    }
    let out = PathBuf::from(variable("OUT_DIR"));
    let target = variable("TARGET");

    let metadata = json_output(Command::new(variable("CARGO")).args(["metadata", "--format-version=1"]));
    let mlx_c = mlx_c_source(&metadata);
    let python = env::var("PYTHON").unwrap_or_else(|_| "python3".into());
    let downloads = path(&metadata["target_directory"]).join("third-party");
    let places = json_output(Command::new(python).arg("vendor/fetch.py").arg(downloads).arg(&target));
    default_variable("CMAKE", &path(&places["cmake"]));
    // On a Mac, the libclang that comes with the compiler matches its headers.
    if !cfg!(target_os = "macos") {
        default_variable("LIBCLANG_PATH", &path(&places["libclang"]));
    }

    build_mlx_c(&mlx_c, &path(&places["mlx"]));
    write_bindings("mlx", &mlx_c, "_?mlx_.*", &out);
    write_bindings("ort", &path(&places["ort"]), "Ort.*|ORT_API_VERSION", &out);

    // OUT_DIR is <profile>/build/<package>/out, and the library lands in <profile>.
    let runtime = out.ancestors().nth(3).expect("a profile folder").join(RUNTIME_FOLDER);
    mirror(&path(&places["runtime"]), &runtime);
    fs::copy(mlx_c.join("LICENSE"), runtime.join("licenses/mlx-c-LICENSE")).expect("mlx-c's licence");
    link(&runtime, &target);
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

#[allow(unsafe_code)]
fn default_variable(name: &str, value: &Path) {
    if env::var_os(name).is_none() {
        // SAFETY: the build script has started no other thread.
        unsafe { env::set_var(name, value) };
    }
}

fn path(value: &Value) -> PathBuf {
    value.as_str().expect("a path").into()
}

fn output(command: &mut Command) -> Vec<u8> {
    let result = command.stderr(Stdio::inherit()).output();
    let result = result.unwrap_or_else(|error| panic!("could not start {command:?}: {error}"));
    assert!(result.status.success(), "{command:?} failed");
    result.stdout
}

fn json_output(command: &mut Command) -> Value {
    serde_json::from_slice(&output(command)).expect("JSON")
}

fn mlx_c_source(metadata: &Value) -> PathBuf {
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let package = packages.find(|package| package["name"] == "mlx-sys").expect("the crate mlx-sys");
    path(&package["manifest_path"]).with_file_name("src/mlx-c")
}

fn build_mlx_c(source: &Path, mlx: &Path) {
    let installed = cmake::Config::new("vendor/mlx-c")
        .profile("Release")
        .define("MLX_C_SOURCE", source)
        .define("MLX_INCLUDE", mlx.join("include"))
        .build();
    println!("cargo::rustc-link-search=native={}", installed.join("lib").display());
    println!("cargo::rustc-link-lib=static=mlxc");
    cc::Build::new().file("src/mlx/cpp/errors.c").flag("-fvisibility=hidden").compile("mlxc_errors");
}

/// The C compiler's header folders. PyPI's libclang brings no headers of its own.
fn system_includes() -> Vec<String> {
    let mut compiler = cc::Build::new().get_compiler().to_command();
    let result = compiler.args(["-E", "-v", "-xc", "/dev/null"]).output().expect("a C compiler");
    String::from_utf8_lossy(&result.stderr)
        .lines()
        .skip_while(|line| !line.starts_with("#include <...>"))
        .skip(1)
        .take_while(|line| line.starts_with(' '))
        .filter(|line| !line.ends_with("(framework directory)"))
        .map(|line| format!("-isystem{}", line.trim()))
        .collect()
}

fn write_bindings(api: &str, include: &Path, items: &str, out: &Path) {
    bindgen::Builder::default()
        .header(format!("include/{api}_bindings.h"))
        .clang_arg(format!("-I{}", include.display()))
        .clang_args(system_includes())
        .detect_include_paths(false)
        .allowlist_item(items)
        .blocklist_function("Ort.*|.*float16|.*complex64")
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .layout_tests(false)
        .generate()
        .unwrap_or_else(|error| panic!("bindings for {api}: {error}"))
        .write_to_file(out.join(format!("{api}_sys.rs")))
        .expect("a writable OUT_DIR");
}

fn mirror(from: &Path, to: &Path) {
    fs::create_dir_all(to).expect("a writable target folder");
    for entry in fs::read_dir(from).expect("the staged runtime").flatten() {
        let (source, copy) = (entry.path(), to.join(entry.file_name()));
        if source.is_dir() {
            mirror(&source, &copy);
        } else {
            // Unlink first: overwriting a library in place crashes a process that has it loaded.
            let _ = fs::remove_file(&copy);
            fs::copy(&source, &copy).expect("a copy of the runtime");
        }
    }
}

fn link(runtime: &Path, target: &str) {
    println!("cargo::rustc-link-search=native={}", runtime.display());
    println!("cargo::rustc-link-lib=dylib=mlx_ort");
    if target.ends_with("darwin") {
        println!("cargo::rustc-link-lib=dylib=c++");
        println!("cargo::rustc-link-arg=-Wl,-rpath,@loader_path/{RUNTIME_FOLDER}");
        println!("cargo::rustc-link-arg-cdylib=-Wl,-install_name,@rpath/libort_mlx.dylib");
    } else {
        println!("cargo::rustc-link-lib=dylib=stdc++");
        // RUNPATH, not RPATH, so that LD_LIBRARY_PATH can swap in MLX's CUDA build.
        println!("cargo::rustc-link-arg=-Wl,--enable-new-dtags,-rpath,$ORIGIN/{RUNTIME_FOLDER}");
        println!("cargo::rustc-link-arg-cdylib=-Wl,--no-undefined");
    }
}
