//! Reads the pieces of a SentencePiece model, which is a protocol buffer.

use prost::Message;

use super::tokens::{NORMAL, Token, USER_DEFINED};
use crate::engine::base::error::{Fault, Result};
use crate::engine::checkpoint::{InputFile, side_files};

/// This is three times the largest model in use. A piece takes up to 16 times its bytes in memory.
const MAX_BYTES: u64 = 16 << 20;

#[derive(Message)]
struct ModelProto {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<SentencePiece>,
    /// This field follows the pieces, so a file that was cut between two of them lacks it.
    #[prost(bytes = "vec", optional, tag = "2")]
    trainer: Option<Vec<u8>>,
    #[prost(message, optional, tag = "3")]
    normalizer: Option<NormalizerSpec>,
}

#[derive(Message)]
struct SentencePiece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    /// GGUF uses the same numbers for the kinds of token.
    #[prost(int32, optional, tag = "3")]
    kind: Option<i32>,
}

#[derive(Message)]
struct NormalizerSpec {
    #[prost(bool, optional, tag = "3")]
    adds_space: Option<bool>,
}

/// Returns the pieces, and whether a space is put before the text.
pub fn read(file: &InputFile) -> Result<(Vec<Token>, bool)> {
    let model =
        (file.source.size() <= MAX_BYTES).then(|| side_files::read_whole(file)).transpose()?;
    let model = model.and_then(|bytes| ModelProto::decode(&bytes[..]).ok());
    let ModelProto { pieces, normalizer, .. } = model
        .filter(|model| !model.pieces.is_empty() && model.trainer.is_some())
        .ok_or_else(|| {
            Fault::UnsupportedTokenizer.because(format!(
                "`{}` is not a whole SentencePiece model of up to {MAX_BYTES} bytes",
                file.path
            ))
        })?;
    // llama.cpp's converter also counts a piece as user-defined only if the settings add it.
    let kind = |kind: Option<i32>| kind.filter(|&kind| kind != USER_DEFINED).unwrap_or(NORMAL);
    let tokens = pieces.into_iter().map(|piece| Token {
        text: piece.text,
        score: piece.score,
        kind: kind(piece.kind),
    });
    Ok((tokens.collect(), normalizer.and_then(|normalizer| normalizer.adds_space).unwrap_or(true)))
}
