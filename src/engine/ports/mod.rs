//! What a family fills in so that its models reach each runtime. The targets read these ports, and so
//! need to know no family.

pub mod gguf;
pub mod mlx;
pub mod serving;
