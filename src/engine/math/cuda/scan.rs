//! Recurrences.

use super::buffers::CudaMatrix;
use super::launch::{Argument, Kernel, SCAN_HELD, WARP, launch};
use super::stream::CudaMath;
use crate::engine::base::error::{Error, Result};
use crate::engine::math::Qkv;

pub fn scan(
    math: &CudaMath,
    Qkv { queries, keys, values }: Qkv<&CudaMatrix>,
    decays: &CudaMatrix,
    rates: Option<&CudaMatrix>,
    state: &mut CudaMatrix,
) -> Result<CudaMatrix> {
    let value_dim = values.cols / decays.cols;
    let key_dim = state.cols / values.cols;
    let sharing = decays.cols * key_dim / keys.cols;
    assert!(queries.len() == keys.len() && keys.len() * sharing == decays.len() * key_dim);
    assert!(values.len() == decays.len() * value_dim && values.rows.is_multiple_of(state.rows));
    assert!(rates.is_none_or(|rates| rates.len() == decays.len()));
    let team = key_dim.div_ceil(SCAN_HELD).next_power_of_two();
    if team > WARP {
        return Err(Error::Device(format!(
            "a GPU runs recurrences whose state has at most {} keys, and this model's has {key_dim}; ask for device=cpu",
            WARP * SCAN_HELD
        )));
    }
    let output = math.blank(values.rows, values.cols)?;
    launch!(
        math, Kernel::new("scan", state.rows * values.cols * team);
        queries, keys, values, decays, rates, state.buffer_mut(), output,
        decays.len(), sharing, key_dim, value_dim, team,
    )?;
    Ok(output)
}
