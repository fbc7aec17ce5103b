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
    let slots = rates.unwrap_or(decays).len();
    let value_dim = values.len() / slots;
    let key_dim = state.cols / values.cols;
    let sharing = slots * key_dim / keys.len();
    assert!(queries.len() == keys.len() && keys.len() * sharing == slots * key_dim);
    assert!(values.len() == slots * value_dim && values.rows.is_multiple_of(state.rows));
    assert!([slots, slots * key_dim].contains(&decays.len()));
    let name = if decays.len() == slots { "scan" } else { "scan_by_key" };
    let team = key_dim.div_ceil(SCAN_HELD).next_power_of_two();
    if team > WARP {
        return Err(Error::Device(format!(
            "a GPU runs recurrences whose state has at most {} keys, and this model's has {key_dim}; ask for device=cpu",
            WARP * SCAN_HELD
        )));
    }
    let output = math.blank(values.rows, values.cols)?;
    launch!(
        math, Kernel::new(name, state.rows * values.cols * team);
        queries, keys, values, decays, rates, state.buffer_mut(), output,
        slots, sharing, key_dim, value_dim, team,
    )?;
    Ok(output)
}
