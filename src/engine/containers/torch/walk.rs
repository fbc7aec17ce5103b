//! Finds every tensor in a pickle, with the path of keys that leads to it.

use std::collections::BTreeSet;

use super::pickle::{Id, Object, Pickle, Value};
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::base::names::excerpt;

const MAX_DEPTH: usize = 100;
/// Shared values are visited once for each path to them, and a small pickle can have very many.
const MAX_VISITS: usize = 8_000_000;
const MAX_PATH_BYTES: usize = 1024;
const MAX_TENSORS: usize = 100_000;
const MAX_LISTED_CLASSES: usize = 100;
/// A saved module keeps its tensors under these, which its state dict leaves out of their names.
const MODULE_FIELDS: [&str; 3] = ["_parameters", "_buffers", "_modules"];

pub struct PickledTensor {
    /// The keys from the root, joined by dots.
    pub path: String,
    /// This many bytes of `path` name the dict or module that holds the tensor.
    pub holder_len: usize,
    pub in_optimizer: bool,
    /// PyTorch's `_rebuild_tensor` would be called with these.
    pub arguments: Id,
}

#[derive(Default)]
pub struct PickleContents {
    pub tensors: Vec<PickledTensor>,
    /// The classes of the objects that were passed over.
    pub classes: BTreeSet<String>,
}

#[derive(Clone, Copy, Default)]
struct Context {
    holder_len: usize,
    in_module: bool,
    in_optimizer: bool,
}

struct Walk<'a> {
    pickle: &'a Pickle,
    path: String,
    ancestors: Vec<Id>,
    visits: usize,
    contents: PickleContents,
}

pub fn contents(pickle: &Pickle) -> Result<PickleContents> {
    let mut walk = Walk {
        pickle,
        path: String::new(),
        ancestors: Vec::new(),
        visits: 0,
        contents: PickleContents::default(),
    };
    walk.visit(pickle.root, Context::default())?;
    Ok(walk.contents)
}

impl Walk<'_> {
    fn check_limits(&self) -> Result<()> {
        let over = [
            (self.visits, MAX_VISITS),
            (self.ancestors.len(), MAX_DEPTH),
            (self.contents.tensors.len(), MAX_TENSORS),
        ];
        if over.iter().any(|(count, limit)| count > limit) {
            return Err(Fault::LimitExceeded.because(format!(
                "the pickle nests deeper than {MAX_DEPTH}, or holds more than {MAX_TENSORS} tensors or {MAX_VISITS} paths"
            )));
        }
        Ok(())
    }

    fn visit(&mut self, id: Id, context: Context) -> Result<()> {
        self.visits += 1;
        self.check_limits()?;
        if self.ancestors.contains(&id) {
            return Ok(());
        }
        self.ancestors.push(id);
        match self.pickle.get(id) {
            Value::List(items) => self.visit_items(items, context)?,
            Value::Dict(entries) => self.visit_entries(entries, context)?,
            Value::Object(object) => self.visit_object(object, context)?,
            Value::Persistent(_) => return Err(self.unsupported("a bare storage")),
            _ => {}
        }
        self.ancestors.pop();
        Ok(())
    }

    fn visit_under(&mut self, key: &str, id: Id, context: Context) -> Result<()> {
        let length = self.path.len();
        self.path.extend([if length == 0 { "" } else { "." }, key]);
        self.visit(id, context)?;
        self.path.truncate(length);
        Ok(())
    }

    fn visit_items(&mut self, items: &[Id], context: Context) -> Result<()> {
        (0..)
            .zip(items)
            .try_for_each(|(at, &item)| self.visit_under(&at.to_string(), item, context))
    }

    fn visit_entries(&mut self, entries: &[Id], mut context: Context) -> Result<()> {
        let (pickle, entries) = (self.pickle, entries.as_chunks::<2>().0);
        let has = |name| entries.iter().any(|&[key, _]| pickle.text(key) == Some(name));
        if !context.in_module {
            context.holder_len = self.path.len();
        }
        let is_module = has("_parameters") && has("_modules");
        context.in_module |= is_module;
        context.in_optimizer |= has("state") && has("param_groups");
        for (index, &[key, value]) in entries.iter().enumerate() {
            match pickle.get(key) {
                Value::Text(key) if is_module && MODULE_FIELDS.contains(&&**key) => {
                    self.visit(value, context)?
                }
                Value::Text(key) => self.visit_under(key, value, context)?,
                Value::Int(key) => self.visit_under(&key.to_string(), value, context)?,
                _ => self.visit_under(&index.to_string(), value, context)?,
            }
        }
        Ok(())
    }

    fn visit_object(&mut self, object: &Object, context: Context) -> Result<()> {
        let pickle = self.pickle;
        let (mut callable, mut arguments) =
            (pickle.text(object.callable).unwrap_or("?"), object.arguments);
        // A tensor of a subclass, or with attributes, is wrapped: (function, class, arguments, state).
        if let ("torch._tensor._rebuild_from_type_v2", Some(&[function, _, inner, _])) =
            (callable, pickle.list(arguments))
        {
            (callable, arguments) = (pickle.text(function).unwrap_or("?"), inner);
        }
        match (callable.strip_prefix("torch._utils._rebuild_"), pickle.list(arguments)) {
            (Some("tensor" | "tensor_v2" | "tensor_v3"), _) if self.path.len() <= MAX_PATH_BYTES => {
                let Context { holder_len, in_optimizer, .. } = context;
                self.contents.tensors.push(PickledTensor { path: self.path.clone(), holder_len, in_optimizer, arguments });
                self.check_limits()
            }
            (Some("tensor" | "tensor_v2" | "tensor_v3"), _) => Err(self.unsupported("named with more than 1024 bytes")),
            (Some("parameter" | "parameter_with_state"), Some(&[data, ..])) => self.visit(data, context),
            (Some("qtensor"), _) => Err(Fault::AlreadyQuantized.because(format!(
                "`{}` is already quantized, by PyTorch's own quantization; start from the original weights",
                excerpt(&self.path)
            ))),
            (Some(kind), _) => Err(self.unsupported(&format!("a {}", excerpt(kind).replace('_', " ")))),
            (None, _) => {
                if self.contents.classes.len() < MAX_LISTED_CLASSES && !self.contents.classes.contains(callable) {
                    self.contents.classes.insert(callable.to_owned());
                }
                self.visit(arguments, context)?;
                self.visit_items(&object.items, context)?;
                self.visit_entries(&object.entries, context)?;
                object.state.map_or(Ok(()), |state| self.visit(state, context))
            }
        }
    }

    fn unsupported(&self, what: &str) -> Error {
        Fault::UnsupportedTensor
            .because(format!("`{}` is {what}; only dense tensors can be read", excerpt(&self.path)))
    }
}
