//! Specialises the CUDA source for one scheme and compiles it with NVRTC.

use std::ffi::CString;
use std::fmt::{Display, Write};

use cudarc::nvrtc::{result, sys};

use crate::engine::base::error::{Error, Result};
use crate::engine::io::Tiling;
use crate::engine::kernels::blocks::{
    DecodeBlocks, EMPHASIS, ENTRY_MASK, EncodeBlocks, LEAST_POWER,
};
use crate::engine::kernels::{CodeFormat, Decode, DecodeInput, Encode};
use crate::engine::scheme::{
    BlockType, Codebook, E2M1_MAGNITUDES, FloatType, Minifloat, Packing, ScaleRule, Threshold,
    UNEVEN_LEVELS, VECTOR, ValueType,
};

/// Threads in a thread block.
pub const THREADS: usize = 128;
/// Weights that a thread of the quantize kernel loads at once.
const UNIT: usize = 8;

/// Kernels that see only floats get this format.
const NO_CODES: CodeFormat = CodeFormat {
    value: ValueType::Q8S,
    zero_point: false,
    minimum: false,
    packing: Packing::BYTES,
};

const COMMON: &str = include_str!("common.cuh");
const ENCODE: &str = concat!(
    include_str!("block.cuh"),
    include_str!("ternary.cuh"),
    include_str!("scales.cuh"),
    include_str!("encode.cu")
);
const DECODE: &str = include_str!("decode.cu");
const PEAK: &str = include_str!("peak.cu");
const BLOCKS: &str = include_str!("blocks.cu");
const CODEBOOK: &str = concat!(include_str!("blocks.cu"), include_str!("codebook.cu"));

/// One specialised kernel. Programs that are equal compile to the same code.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Program {
    body: &'static str,
    constants: String,
    /// The type whose codebook it searches. That is long, so it is spelled out only to compile.
    codebook: Option<BlockType>,
}

/// How many threads share a block, and how many units each keeps in registers.
pub fn team_for(tiling: Tiling) -> (usize, usize) {
    let units = tiling.block_cols.div_ceil(UNIT) * tiling.block_rows;
    let (team, held) = match units {
        ..=8 => (units.div_ceil(2).next_power_of_two(), 2),
        9..=128 => (units.div_ceil(4).next_power_of_two(), 4),
        129..=256 => (THREADS, 2),
        257..=512 => (THREADS, 4),
        _ => (THREADS, 0),
    };
    (team, if tiling.block_rows == 1 { held } else { 0 })
}

/// Weights that a thread of the dequantize kernel stores at once: 16 bytes, so that a warp's
/// stores leave no gaps.
pub fn decode_unit(call: &Decode) -> usize {
    16 / call.output.bytes()
}

impl Program {
    pub fn encode(call: &Encode) -> Self {
        let quantizer = call.quantizer;
        let Tiling { cols, block_cols, .. } = call.tiling;
        let aligned = cols.is_multiple_of(UNIT) && block_cols.is_multiple_of(UNIT);
        let mut program = Self::new(ENCODE, call.input, quantizer.format, aligned);
        let (team, held) = team_for(call.tiling);
        program.define("int UNIT", UNIT);
        program.define("int TEAM", team);
        program.define("int HELD", held);
        let unpadded =
            quantizer.format.line_bytes(cols) * 8 == cols * quantizer.format.packing.bits as usize;
        let full = block_cols == team * held * UNIT && cols.is_multiple_of(block_cols) && unpadded;
        program.define("bool FULL_GROUPS", full && call.importance.is_empty());
        program.define("bool WEIGHTED", !call.importance.is_empty());
        program.define("bool PRESET", call.preset.is_some());
        let (rule, threshold) = match quantizer.method.rule {
            ScaleRule::Ternary(threshold, _) => ("Ternary".to_owned(), threshold),
            other => (format!("{other:?}"), Threshold::Manual),
        };
        program.define("Rule RULE", format!("Rule::{rule}"));
        program.define("Threshold THRESHOLD", format!("Threshold::{threshold:?}"));
        program.define("Global GLOBAL", format!("Global::{:?}", quantizer.global_mode));
        program.define("bool ROUND_UP", quantizer.method.round_up);
        program.define("u32 GRID_DROPPED_BITS", quantizer.grid.dropped_bits);
        program.define("float GRID_MIN_NORMAL", literal(quantizer.grid.min_normal));
        program.define("float GRID_FLOOR", literal(quantizer.grid.floor));
        program.define("float GRID_MAX", literal(quantizer.grid.max));
        program.define("int CANDIDATES", quantizer.candidates());
        program.define("__constant__ float FACTORS[]", list(&quantizer.factors));
        program
    }

    pub fn decode(call: &Decode) -> Self {
        let Tiling { cols, block_cols, .. } = call.tiling;
        let (input, format) = match call.input {
            DecodeInput::Floats(float) => (float, NO_CODES),
            DecodeInput::Codes { format, .. } => (FloatType::F32, format),
        };
        let mut program = Self::new(DECODE, input, format, cols.is_multiple_of(UNIT));
        program.define("int UNIT", decode_unit(call));
        program.define("bool FROM_CODES", matches!(call.input, DecodeInput::Codes { .. }));
        program.define("Float OUTPUT", format!("Float::{:?}", call.output));
        // Zero stands for a whole row, so that rows of every length share one kernel.
        program.define("u32 GROUP", if block_cols < cols { block_cols } else { 0 });
        program
    }

    pub fn peak(input: FloatType) -> Self {
        let mut program = Self::new(PEAK, input, NO_CODES, false);
        program.define("int UNIT", UNIT);
        program
    }

    pub fn encode_blocks(call: &EncodeBlocks) -> Self {
        let program = Self::blocks(call.kind, call.input, Some(call.is_plain()), &call.reaches());
        match call.kind.codebook() {
            Some(book) => program.with_codebook(book, call),
            None => program,
        }
    }

    fn with_codebook(self, book: &Codebook, call: &EncodeBlocks) -> Self {
        let mut program = Self { body: CODEBOOK, codebook: Some(call.kind), ..self };
        program.define("int VECTOR", VECTOR);
        program.define("int WIDTH", book.width);
        program.define("int MAGNITUDE_COUNT", book.magnitudes.len());
        program.define("int FIRST_CHANGE", call.scale_changes().start());
        program.define("int LAST_CHANGE", call.scale_changes().end());
        program.define("u32 ENTRY_MASK", ENTRY_MASK);
        program.define("bool EVEN_SIGNS", book.has_even_signs);
        program.define("float SCALE_UNIT", literal(book.scale_unit));
        program.define("__constant__ float GUESS[]", list(&book.guess));
        program.define("__constant__ float MAGNITUDES[]", list(book.magnitudes));
        program
    }

    pub fn decode_blocks(call: &DecodeBlocks) -> Self {
        Self::blocks(call.kind, call.output, None, &[1.0])
    }

    /// Kernels that see floats alone. They may use what `common.cuh` defines.
    pub fn of_floats(body: &'static str) -> Self {
        let mut program = Self::new(body, FloatType::F32, NO_CODES, false);
        program.define("int UNIT", UNIT);
        program
    }

    /// `is_plain` is `None` for decoding.
    fn blocks(kind: BlockType, float: FloatType, is_plain: Option<bool>, reaches: &[f32]) -> Self {
        let mut program = Self { body: BLOCKS, constants: String::new(), codebook: None };
        let shape = kind.shape();
        let scale_range = shape.scale_range.unwrap_or((1, 1));
        for (name, value) in [
            ("THREADS", THREADS),
            ("UNIT", UNIT),
            ("STORED_BITS", 8),
            ("GROUP", shape.group),
            ("GROUPS", shape.groups()),
            ("CANDIDATES", reaches.len()),
        ] {
            program.define(&format!("int {name}"), value);
        }
        for (name, value) in [
            ("LOW", shape.range.0),
            ("HIGH", shape.range.1),
            ("SCALE_LOW", scale_range.0),
            ("SCALE_HIGH", scale_range.1),
        ] {
            program.define(&format!("float {name}"), literal(value.into()));
        }
        program.define("float EMPHASIS", literal(EMPHASIS));
        program.define("float LEAST_POWER", literal(LEAST_POWER));
        program.define("bool ALIGNED", true);
        program.define("bool ENCODES", is_plain.is_some());
        program.define("bool PLAIN", is_plain.unwrap_or(true));
        program.define("bool SCALED", shape.scale_range.is_some());
        program.define("Float INPUT", format!("Float::{float:?}"));
        program.define("Levels LEVELS", format!("Levels::{:?}", shape.levels));
        program.define("__constant__ float REACHES[]", list(reaches));
        program.constants += &format!("#define UNEVEN_LEVELS {}\n", list(&UNEVEN_LEVELS));
        program.constants += &format!("#define E2M1_MAGNITUDES {}\n", list(&E2M1_MAGNITUDES));
        program
    }

    fn new(body: &'static str, input: FloatType, format: CodeFormat, aligned: bool) -> Self {
        let mut program = Self { body, constants: String::new(), codebook: None };
        let integer = Minifloat { mantissa_bits: 0, min_normal: 1.0, max_code: 0 };
        let float = format.value.minifloat().unwrap_or(integer);
        program.define("int THREADS", THREADS);
        program.define("bool ALIGNED", aligned);
        program.define("Float INPUT", format!("Float::{input:?}"));
        program.define("int VALUE_BITS", format.value.bits());
        program.define("int STORED_BITS", format.packing.bits);
        program.define("int BIAS", format.bias());
        program.define("bool ZERO_POINT", format.zero_point);
        program.define("bool MINIMUM", format.minimum);
        program.define("float LOW", literal(format.value.range().0));
        program.define("float HIGH", literal(format.value.range().1));
        program.define("int MANTISSA_BITS", float.mantissa_bits);
        program.define("float MIN_NORMAL", literal(float.min_normal));
        program.define("u32 MAX_CODE", float.max_code);
        program
    }

    pub fn define(&mut self, declaration: &str, value: impl Display) {
        // Writing to a string cannot fail.
        let _ = writeln!(self.constants, "constexpr {declaration} = {value};");
    }

    /// Compiles to machine code for a card of this compute capability, since PTX needs a driver at
    /// least as new as NVRTC. Only a card that NVRTC does not know gets PTX, for an older one.
    pub fn compile(&self, (major, minor): (i32, i32)) -> Result<Vec<u8>> {
        let entries = self.codebook.and_then(BlockType::codebook).map(entries).unwrap_or_default();
        let source = COMMON.replace("SCHEME_CONSTANTS", &self.constants) + &entries + self.body;
        let source = CString::new(source).map_err(failure)?;
        let card = 10 * major + minor;
        let nearest = known_architectures()?.into_iter().filter(|&known| known <= card).max();
        let nearest = nearest.ok_or_else(|| failure(format!("it is too new for sm_{card}")))?;
        let kind = if nearest == card { "sm" } else { "compute" };
        let target = format!("--gpu-architecture={kind}_{nearest}");
        let program = NvrtcProgram(result::create_program(&source, None).map_err(failure)?);
        program.compile(&[target.as_str(), "--std=c++17", "--fmad=false"])?;
        if nearest == card { program.cubin() } else { program.ptx() }
    }
}

/// Rust prints the shortest decimal that reads back as the same F32.
fn literal(value: f32) -> String {
    format!("{value:e}f")
}

fn list(values: &[impl Copy + Into<f32>]) -> String {
    let literals = Vec::from_iter(values.iter().map(|&value| literal(value.into())));
    format!("{{{}}}", literals.join(", "))
}

/// Spells out a codebook's entries as a table, and as a macro that calls another with each entry's
/// number and digits.
fn entries(book: &Codebook) -> String {
    let digits = Vec::from_iter(book.entries.iter().map(|digits| format!("{digits}u")));
    let calls = digits.iter().enumerate().map(|(entry, digits)| format!("F({entry}u, {digits})"));
    format!(
        "__device__ const u32 ENTRIES[] = {{{}}};\n#define EACH_ENTRY(F) {}\n",
        digits.join(", "),
        Vec::from_iter(calls).join(" ")
    )
}

fn failure(cause: impl Display) -> Error {
    Error::Device(format!("NVRTC could not compile a kernel: {cause}"))
}

fn known_architectures() -> Result<Vec<i32>> {
    let mut count = 0;
    // SAFETY: `count` is writable.
    unsafe { sys::nvrtcGetNumSupportedArchs(&raw mut count) }.result().map_err(failure)?;
    let mut known = vec![0; count as usize];
    // SAFETY: the buffer has the length that NVRTC asked for.
    unsafe { sys::nvrtcGetSupportedArchs(known.as_mut_ptr()) }.result().map_err(failure)?;
    Ok(known)
}

struct NvrtcProgram(sys::nvrtcProgram);

impl NvrtcProgram {
    fn compile(&self, options: &[&str]) -> Result<()> {
        // SAFETY: the handle is live until `self` drops.
        if let Err(error) = unsafe { result::compile_program(self.0, options) } {
            // SAFETY: as above.
            let log = unsafe { result::get_program_log(self.0) }.map_err(failure)?;
            let log = String::from_utf8_lossy(bytemuck::cast_slice(&log));
            return Err(failure(format!("{error}: {}", log.trim_end_matches('\0'))));
        }
        Ok(())
    }

    /// The text ends with a NUL, as the driver needs.
    fn ptx(&self) -> Result<Vec<u8>> {
        // SAFETY: the handle is live and compiled.
        let text = unsafe { result::get_ptx(self.0) }.map_err(failure)?;
        Ok(bytemuck::cast_slice(&text).to_vec())
    }

    fn cubin(&self) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the handle is live and compiled, and `size` is writable.
        unsafe { sys::nvrtcGetCUBINSize(self.0, &raw mut size) }.result().map_err(failure)?;
        let mut cubin = vec![0u8; size];
        // SAFETY: the buffer has the size that NVRTC asked for.
        unsafe { sys::nvrtcGetCUBIN(self.0, cubin.as_mut_ptr().cast()) }
            .result()
            .map_err(failure)?;
        Ok(cubin)
    }
}

impl Drop for NvrtcProgram {
    fn drop(&mut self) {
        // SAFETY: the handle came from `create_program`, and is destroyed only here.
        let _ = unsafe { result::destroy_program(self.0) };
    }
}
