//! An ONNX model's samples. The input is the model's length in four bytes, the model, and the samples.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((length, rest)) = bytes.split_first_chunk()
        && let Some((model, samples)) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)
    {
        quantd::fuzz::samples(model, samples);
    }
});
