//! What a file's name says about how it will be read. Only speed depends on it.

const WEIGHTS: [&str; 7] = ["safetensors", "gguf", "pt", "pth", "ckpt", "distcp", "onnx"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    /// A program that takes more than a few tensors goes on to read them all, in any order.
    Weights,
    /// Read in whole column chunks, whose places the footer gives.
    Parquet,
    Other,
}

impl Format {
    pub fn of(path: &str) -> Self {
        match path.rsplit_once('.') {
            Some((_, "parquet")) => Self::Parquet,
            Some((_, extension)) if WEIGHTS.contains(&extension) => Self::Weights,
            _ => Self::Other,
        }
    }
}
