//! The object store: the only code that knows aws-sdk-s3.

mod object;

pub use object::*;
