//! Where the stages send their messages, without knowing ONNX Runtime.

#[derive(Debug, Clone, Copy)]
pub enum Level {
    Verbose,
    Info,
    Warning,
}

pub trait Log: Send + Sync {
    fn write(&self, level: Level, message: &str);
}
