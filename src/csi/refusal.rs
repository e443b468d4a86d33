//! Why a call failed.

use serde::{Deserialize, Serialize};
use tonic::{Code, Status};

/// Unlike a [`Status`], it gives every I/O error the code `Internal`: the others mean something else to kubelet.
#[derive(Serialize, Deserialize)]
pub struct Refusal {
    pub code: i32,
    pub message: String,
}

impl Refusal {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code: code.into(), message: message.into() }
    }
}

impl From<std::io::Error> for Refusal {
    fn from(error: std::io::Error) -> Self {
        Self::new(Code::Internal, format!("the driver cannot use its directories or processes: {error}"))
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        Self::new(refusal.code.into(), refusal.message)
    }
}
