//! Which runtimes the tests load each family's results in.

/// vLLM's loader takes every family in all of [`Tested::SCHEMES`].
#[derive(Clone, Copy)]
pub struct Tested {
    /// The schemes whose compressed-tensors results give quantd's own logits in transformers.
    pub in_transformers: &'static [&'static str],
    /// Whether llama.cpp ran the GGUF file. If not, that was compared with its converter's.
    pub in_llama_cpp: bool,
    /// What else a user of this family should know.
    pub note: Option<&'static str>,
}

impl Tested {
    pub const SCHEMES: &[&str] = &["int4", "fp8", "nvfp4"];

    pub const DENSE: Self = Self { in_transformers: Self::SCHEMES, in_llama_cpp: true, note: None };
    /// transformers misreads experts in NVFP4.
    pub const EXPERTS: Self = Self { in_transformers: &["int4", "fp8"], ..Self::DENSE };
    /// transformers reads these families' experts only as stacks of floats.
    pub const STACKED_EXPERTS: Self = Self { in_transformers: &[], ..Self::DENSE };

    pub const fn noting(self, note: &'static str) -> Self {
        Self { note: Some(note), ..self }
    }
}
