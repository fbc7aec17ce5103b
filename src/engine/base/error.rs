//! The engine's errors. A [`Fault`] is the user's to fix; the other kinds are the operator's.

use std::fmt::Display;

use super::names::named_enum;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{message}")]
    Input { fault: Fault, message: String },
    #[error(transparent)]
    Io(std::io::Error),
    #[error("the compute device failed: {0}")]
    Device(String),
    #[error("the work was cancelled")]
    Cancelled,
}

named_enum! {
    /// What is wrong with a file or an option. Each name is a stable error `code`.
    pub enum Fault {
        InvalidOption = "invalid_option",
        EmptyFile = "empty_file",
        GitLfsPointer = "git_lfs_pointer",
        HtmlPage = "html_page",
        UnknownFormat = "unknown_format",
        TruncatedFile = "truncated_file",
        HeaderTooLarge = "header_too_large",
        InvalidHeader = "invalid_header",
        DuplicateTensor = "duplicate_tensor",
        InvalidOffsets = "invalid_offsets",
        InvalidArchive = "invalid_archive",
        InvalidPickle = "invalid_pickle",
        InvalidJson = "invalid_json",
        LimitExceeded = "limit_exceeded",
        NoWeights = "no_weights",
        AmbiguousWeights = "ambiguous_weights",
        MissingShards = "missing_shards",
        IndexMismatch = "index_mismatch",
        UnsupportedLayout = "unsupported_layout",
        AlreadyQuantized = "already_quantized",
        UnsupportedTensor = "unsupported_tensor",
        AdapterOnly = "adapter_only",
        UnsupportedAdapter = "unsupported_adapter",
        AdapterMismatch = "adapter_mismatch",
        MissingConfig = "missing_config",
        UnsupportedArchitecture = "unsupported_architecture",
        UnsupportedRuntime = "unsupported_runtime",
        UnsupportedTokenizer = "unsupported_tokenizer",
        MissingTensors = "missing_tensors",
        ShapeMismatch = "shape_mismatch",
        InvalidImatrix = "invalid_imatrix",
        IndivisibleShape = "indivisible_shape",
        MixedSiblings = "mixed_siblings",
        SourceUnavailable = "source_unavailable",
        UnmatchedRule = "unmatched_rule",
        StrictFallback = "strict_fallback",
        NonFiniteWeights = "non_finite_weights",
        ValueOverflow = "value_overflow",
        BudgetTooSmall = "budget_too_small",
        InsufficientMemory = "insufficient_memory",
        InvalidSamples = "invalid_samples",
        UnsupportedOperator = "unsupported_operator",
        GraphFailed = "graph_failed",
    }
}

/// A source can only fail with an I/O error, so it wraps in one any fault that is the user's.
impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        error.downcast().unwrap_or_else(Self::Io)
    }
}

impl Fault {
    pub fn because(self, message: impl Into<String>) -> Error {
        Error::Input { fault: self, message: message.into() }
    }
}

pub fn invalid(key: &str, problem: impl Display) -> Error {
    Fault::InvalidOption.because(format!("`{key}`: {problem}"))
}

impl Error {
    /// Stands in for `Clone`, which I/O errors lack.
    pub fn repeat(&self) -> Self {
        match self {
            Self::Input { fault, message } => fault.because(message),
            other => std::io::Error::other(other.to_string()).into(),
        }
    }

    /// Names the file that an input error is about.
    pub fn in_file(self, path: &str) -> Self {
        match self {
            Self::Input { fault, message } => fault.because(format!("`{path}`: {message}")),
            other => other,
        }
    }
}
