//! Reads a pickle into inert data. A call is recorded and never made, so no code runs.
//!
//! Values live in one list and refer to each other by position. Sharing, cycles and deep nesting
//! therefore cost nothing to build, copy or drop.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::sync::Arc;

use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::containers::little_endian;
use crate::engine::io::{Source, SourceFailure, SourceReader};

/// About 20 values and 40 operations make a tensor.
const MAX_VALUES: usize = 2_000_000;
const MAX_OPERATIONS: usize = 8_000_000;
/// Longer text is no name or key, so it is skipped.
const MAX_TEXT_BYTES: u64 = 2048;
const MAX_TOTAL_TEXT_BYTES: u64 = 32 << 20;

pub type Id = u32;

pub enum Value {
    /// `None`, a float, bytes, or anything else that cannot matter to a tensor.
    Opaque,
    Int(i64),
    Text(Box<str>),
    /// A list, tuple or set.
    List(Vec<Id>),
    /// Keys and values alternate.
    Dict(Vec<Id>),
    /// A class or function, as `module.name`.
    Global(Box<str>),
    Object(Box<Object>),
    /// Something stored outside the pickle, which for PyTorch is a storage.
    Persistent(Id),
}

/// Records a call that was not made, and what was then done to its result.
pub struct Object {
    pub callable: Id,
    pub arguments: Id,
    pub state: Option<Id>,
    pub items: Vec<Id>,
    /// Keys and values alternate.
    pub entries: Vec<Id>,
}

pub struct Pickle {
    values: Vec<Value>,
    pub root: Id,
    /// The pickle ends at this offset in the source.
    pub end: u64,
}

pub fn invalid(problem: impl std::fmt::Display) -> Error {
    Fault::InvalidPickle.because(format!("the PyTorch file is damaged: {problem}"))
}

impl Pickle {
    pub fn read(source: &Arc<dyn Source>, range: Range<u64>) -> Result<Self> {
        let mut unpickler = Unpickler {
            input: BufReader::with_capacity(1 << 16, SourceReader::of_range(source, range.clone()))
                .take(u64::MAX),
            values: Vec::new(),
            stack: Vec::new(),
            marks: Vec::new(),
            memo: HashMap::new(),
            text_bytes: 0,
        };
        for _ in 0..MAX_OPERATIONS {
            let [opcode] = unpickler.bytes()?;
            if opcode == b'.' {
                let end = range.start + (u64::MAX - unpickler.input.limit());
                return Ok(Self { root: unpickler.pop()?, values: unpickler.values, end });
            }
            unpickler.step(opcode)?;
        }
        Err(too_large())
    }

    pub fn get(&self, id: Id) -> &Value {
        &self.values[id as usize]
    }

    pub fn all(&self) -> impl Iterator<Item = &Value> {
        self.values.iter()
    }

    pub fn list(&self, id: Id) -> Option<&[Id]> {
        if let Value::List(items) = self.get(id) { Some(items) } else { None }
    }

    pub fn text(&self, id: Id) -> Option<&str> {
        if let Value::Text(text) | Value::Global(text) = self.get(id) { Some(text) } else { None }
    }

    pub fn count(&self, id: Id) -> Option<u64> {
        if let Value::Int(number) = self.get(id) { (*number).try_into().ok() } else { None }
    }
}

fn too_large() -> Error {
    Fault::LimitExceeded.because(format!(
        "the pickle has more than {MAX_VALUES} values, {MAX_OPERATIONS} operations or {MAX_TOTAL_TEXT_BYTES} bytes of text; save the state dict by itself"
    ))
}

fn unreadable(error: io::Error) -> Error {
    SourceFailure::or_bad_data(error, |_| {
        Fault::TruncatedFile
            .because("the file is truncated: its pickle ends early; download or copy it again")
    })
}

struct Unpickler {
    /// The limit only counts what has been read.
    input: io::Take<BufReader<SourceReader>>,
    values: Vec<Value>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u32, Id>,
    text_bytes: u64,
}

impl Unpickler {
    fn step(&mut self, opcode: u8) -> Result<()> {
        let value = match opcode {
            b'N' | 0x89 => Value::Opaque,
            0x88 => Value::Int(1),
            b'K' => Value::Int(self.unsigned::<1>()? as i64),
            b'M' => Value::Int(self.unsigned::<2>()? as i64),
            b'J' => Value::Int(i32::from_le_bytes(self.bytes()?).into()),
            0x8a => self.unsigned::<1>().and_then(|length| self.long(length))?,
            b'I' | b'L' | b'F' => {
                self.line()?.trim_end_matches('L').parse().map_or(Value::Opaque, Value::Int)
            }
            b'G' => self.skip(8)?,
            b'U' | 0x8c => self.unsigned::<1>().and_then(|length| self.text(length))?,
            b'T' | b'X' => self.unsigned::<4>().and_then(|length| self.text(length))?,
            0x8d => self.unsigned::<8>().and_then(|length| self.text(length))?,
            b'C' => self.unsigned::<1>().and_then(|length| self.skip(length))?,
            b'B' | 0x8b => self.unsigned::<4>().and_then(|length| self.skip(length))?,
            0x8e | 0x96 => self.unsigned::<8>().and_then(|length| self.skip(length))?,
            b')' | b']' | 0x8f => Value::List(Vec::new()),
            b'}' => Value::Dict(Vec::new()),
            0x85..=0x87 => Value::List(self.pop_many((opcode - 0x84).into())?),
            b't' | b'l' | 0x91 => Value::List(self.pop_to_mark()?),
            b'd' => Value::Dict(self.pop_to_mark()?),
            b'c' => Value::Global(format!("{}.{}", self.line()?, self.line()?).into()),
            0x93 => self.global_from_stack()?,
            b'R' | 0x81 => self.call()?,
            0x92 => self.pop().and_then(|_keywords| self.call())?,
            b'Q' => Value::Persistent(self.pop()?),
            _ => return self.rearrange(opcode),
        };
        if self.values.len() == MAX_VALUES || self.text_bytes > MAX_TOTAL_TEXT_BYTES {
            return Err(too_large());
        }
        self.stack.push(self.values.len() as Id);
        self.values.push(value);
        Ok(())
    }

    /// Runs an operation that makes no new value.
    fn rearrange(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            0x80 => _ = self.bytes::<1>()?,
            0x95 => _ = self.bytes::<8>()?,
            b'(' => self.marks.push(self.stack.len()),
            b'0' => _ = self.pop()?,
            b'1' => _ = self.pop_to_mark()?,
            b'2' => self.stack.push(self.top()?),
            b'q' | b'r' | 0x94 => {
                let key =
                    if opcode == 0x94 { self.memo.len() as u32 } else { self.memo_key(opcode)? };
                if self.memo.insert(key, self.top()?).is_none() && self.memo.len() > MAX_VALUES {
                    return Err(too_large());
                }
            }
            b'h' | b'j' => {
                let key = self.memo_key(opcode)?;
                let id = self.memo.get(&key).ok_or_else(|| invalid("a reference leads nowhere"))?;
                self.stack.push(*id);
            }
            b'a' => self.pop_many(1).and_then(|items| self.extend(items, false))?,
            b'e' | 0x90 => self.pop_to_mark().and_then(|items| self.extend(items, false))?,
            b's' => self.pop_many(2).and_then(|entries| self.extend(entries, true))?,
            b'u' => self.pop_to_mark().and_then(|entries| self.extend(entries, true))?,
            b'b' => {
                let (state, target) = (self.pop()?, self.top()?);
                if let Value::Object(object) = &mut self.values[target as usize] {
                    object.state = Some(state);
                }
            }
            _ => {
                return Err(invalid(format!(
                    "its pickle has the unsupported operation {opcode:#04x}"
                )));
            }
        }
        Ok(())
    }

    fn global_from_stack(&mut self) -> Result<Value> {
        let (name, module) = (self.pop()?, self.pop()?);
        let (Value::Text(module), Value::Text(name)) =
            (&self.values[module as usize], &self.values[name as usize])
        else {
            return Err(invalid("a class has no name"));
        };
        self.text_bytes += (module.len() + name.len()) as u64;
        Ok(Value::Global(format!("{module}.{name}").into()))
    }

    fn call(&mut self) -> Result<Value> {
        let (arguments, callable) = (self.pop()?, self.pop()?);
        if !matches!(&self.values[callable as usize], Value::Global(name) if &**name == "collections.OrderedDict")
        {
            let object =
                Object { callable, arguments, state: None, items: Vec::new(), entries: Vec::new() };
            return Ok(Value::Object(Box::new(object)));
        }
        // Python 2 passed the entries as a list of pairs. They are moved, since copying a list that
        // is shared could take memory without end.
        let mut take = |id: Id| match &mut self.values[id as usize] {
            Value::List(items) => std::mem::take(items),
            _ => Vec::new(),
        };
        let pairs = take(arguments).first().map(|&pairs| take(pairs)).unwrap_or_default();
        Ok(Value::Dict(pairs.into_iter().flat_map(take).collect()))
    }

    fn extend(&mut self, ids: Vec<Id>, are_entries: bool) -> Result<()> {
        let target = self.top()?;
        match (&mut self.values[target as usize], are_entries) {
            (Value::List(list), false) | (Value::Dict(list), true) => list.extend(ids),
            (Value::Object(object), false) => object.items.extend(ids),
            (Value::Object(object), true) => object.entries.extend(ids),
            _ => return Err(invalid("items are added to something that holds none")),
        }
        Ok(())
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().ok_or_else(|| invalid("its pickle's stack runs out"))
    }

    fn pop(&mut self) -> Result<Id> {
        self.top().inspect(|_| _ = self.stack.pop())
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<Id>> {
        let start = self.stack.len().checked_sub(count);
        Ok(self.stack.split_off(start.ok_or_else(|| invalid("its pickle's stack runs out"))?))
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_many(count.ok_or_else(|| invalid("its pickle lacks a mark"))?)
    }

    fn bytes<const COUNT: usize>(&mut self) -> Result<[u8; COUNT]> {
        let mut bytes = [0; COUNT];
        self.input.read_exact(&mut bytes).map_err(unreadable).map(|()| bytes)
    }

    fn unsigned<const BYTES: usize>(&mut self) -> Result<u64> {
        Ok(little_endian(&self.bytes::<BYTES>()?))
    }

    fn memo_key(&mut self, opcode: u8) -> Result<u32> {
        let short = matches!(opcode, b'q' | b'h');
        Ok(if short { self.unsigned::<1>() } else { self.unsigned::<4>() }? as u32)
    }

    fn long(&mut self, length: u64) -> Result<Value> {
        if !(1..=8).contains(&length) {
            return if length == 0 { Ok(Value::Int(0)) } else { self.skip(length) };
        }
        let mut bytes = [0; 8];
        self.input.read_exact(&mut bytes[8 - length as usize..]).map_err(unreadable)?;
        Ok(Value::Int(i64::from_le_bytes(bytes) >> (64 - 8 * length)))
    }

    fn skip(&mut self, length: u64) -> Result<Value> {
        let skipped = io::copy(&mut self.input.by_ref().take(length), &mut io::sink());
        match skipped.map_err(unreadable)? {
            skipped if skipped == length => Ok(Value::Opaque),
            _ => Err(unreadable(io::ErrorKind::UnexpectedEof.into())),
        }
    }

    fn text(&mut self, length: u64) -> Result<Value> {
        if length > MAX_TEXT_BYTES {
            return self.skip(length);
        }
        let mut bytes = vec![0; length as usize];
        self.input.read_exact(&mut bytes).map_err(unreadable)?;
        self.text_bytes += length;
        Ok(Value::Text(String::from_utf8_lossy(&bytes).into()))
    }

    fn line(&mut self) -> Result<String> {
        let mut line = Vec::new();
        let mut limited = self.input.by_ref().take(MAX_TEXT_BYTES);
        limited.read_until(b'\n', &mut line).map_err(unreadable)?;
        self.text_bytes += line.len() as u64;
        let text =
            line.strip_suffix(b"\n").ok_or_else(|| invalid("a line of its pickle has no end"))?;
        Ok(String::from_utf8_lossy(text).into_owned())
    }
}
