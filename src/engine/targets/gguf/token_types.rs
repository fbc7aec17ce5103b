//! A BERT reranker tells the document from the query by its tokens' type, and llama.cpp gives every
//! token the query's. But the query comes first and is short, so a token's position says much about its
//! type. The table of positions therefore takes over the difference between the two types' embeddings.

use std::io;

use crate::engine::base::Warning;
use crate::engine::base::error::Result;
use crate::engine::io::Source;
use crate::engine::model::Model;
use crate::engine::spec::Lookup;
use crate::engine::tensor::{FloatReader, Tensor, Transform};

/// A position's share of the document's type grows evenly, from none at the first to all at this one.
const FIRST_OF_DOCUMENT: u64 = 16;

struct Positions {
    plain: FloatReader,
    types: FloatReader,
    width: u64,
}

/// Does nothing to a model with one token type.
pub fn fold_into_positions(model: &mut Model) -> Result<Option<Warning>> {
    let find = |table: Lookup| model.spec().weights.iter().position(|it| it.role == table.role());
    let found = find(Lookup::Position).zip(find(Lookup::TokenType));
    let Some((positions, types)) = found.filter(|&(_, types)| model.weights[types].shape[0] > 1)
    else {
        return Ok(None);
    };
    let plain = &model.weights[positions];
    let source = Positions {
        plain: FloatReader::new(plain)?,
        types: FloatReader::new(&model.weights[types])?,
        width: plain.shape[1],
    };
    let Tensor { dtype, storage, .. } = Tensor::of_floats(plain.shape.clone(), source);
    model.weights[positions] = Tensor { dtype, storage, ..plain.clone() };
    // A runtime that does pass types must not add the difference again.
    let order = vec![0; model.weights[types].shape[0] as usize].into();
    model.weights[types] =
        model.weights[types].transformed(&[Transform::Permute { axis: 0, order }])?;
    let message = "llama.cpp cannot tell this reranker where the query ends, so the file assumes a query of \
                   about 8 tokens. Scores differ from the original's at any precision, and close documents change \
                   places; evaluate=true measures that, and runtime=transformers avoids it";
    Ok(Some(Warning::new("computed_differently", message)))
}

impl Source for Positions {
    fn size(&self) -> u64 {
        4 * self.plain.view.elements()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let range = offset / 4..(offset + buffer.len() as u64).div_ceil(4);
        let (mut for_plain, mut for_types) = Default::default();
        let plain = self.plain.read_f32(range.clone(), &mut for_plain).map_err(io::Error::other)?;
        let types =
            self.types.read_f32(0..2 * self.width, &mut for_types).map_err(io::Error::other)?;
        let shifted = |(at, value): (u64, &f32)| {
            let share = (at / self.width).min(FIRST_OF_DOCUMENT) as f32 / FIRST_OF_DOCUMENT as f32;
            let column = (at % self.width) as usize;
            value + share * (types[self.width as usize + column] - types[column])
        };
        let values = Vec::from_iter(range.zip(plain).map(shifted));
        buffer.copy_from_slice(
            &bytemuck::cast_slice(&values)[(offset % 4) as usize..][..buffer.len()],
        );
        Ok(())
    }
}
