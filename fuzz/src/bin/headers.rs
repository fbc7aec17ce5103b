//! The headers of safetensors, quantd's own layout and Burnpack.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    quantd::fuzz::weight_file(bytes);
    // Most changes to a header alter its length, so the input is also tried with that put right.
    if let Some(end) = bytes.windows(2).rposition(|pair| pair == b"}}").filter(|&end| end > 8) {
        let length =
            end + 2 - 8 + bytes[end + 2..].iter().take_while(|&&byte| byte == b' ').count();
        quantd::fuzz::weight_file(&[&(length as u64).to_le_bytes(), &bytes[8..]].concat());
    }
});
