//! The command, or the line of code, that runs a result.

use serde_json::json;

use crate::engine::checkpoint::is_projector;
use crate::engine::model::Task;
use crate::engine::options::Runtime;
use crate::engine::plan::RuntimeFit;
use crate::engine::targets::onnx;

#[derive(Clone)]
pub enum Location {
    Folder(String),
    /// The result is one file, under a name that the user gave it.
    File(String),
    /// The result is in the repository with this id on the Hub.
    Hub(String),
}

impl Location {
    pub fn here() -> Self {
        Self::Folder(".".to_owned())
    }

    /// Returns the location as an argument that no program takes for an option.
    fn whole(&self) -> String {
        let (Self::Folder(name) | Self::File(name) | Self::Hub(name)) = self;
        if name.starts_with('-') { format!("./{name}") } else { name.clone() }
    }

    fn of_file(&self, path: &str) -> String {
        match self {
            Self::Folder(folder) if folder != "." => {
                format!("{}/{path}", self.whole().trim_end_matches('/'))
            }
            Self::File(_) => self.whole(),
            _ => path.to_owned(),
        }
    }
}

/// Returns the command for the runtime that the job `asked` for, or else for the first that loads the
/// result. `paths` are the result's files.
pub fn command(
    asked: Option<Runtime>,
    runtimes: &[RuntimeFit],
    task: Option<Task>,
    paths: &[&str],
    location: &Location,
) -> Option<String> {
    let loading = runtimes.iter().filter(|fit| fit.loads).map(|fit| fit.runtime);
    let runtime = asked.into_iter().chain(loading).next()?;
    let quoted = |word: String| shlex::try_quote(&word).ok().map(String::from);
    let file = |path: &str| quoted(location.of_file(path));
    let (model, literal) = (quoted(location.whole())?, json!(location.whole()));
    let weights = paths.iter().filter(|path| path.starts_with("model") && path.ends_with(".gguf"));
    let weights = file(weights.min().unwrap_or(&""))?;
    let projector = paths.iter().find(|path| is_projector(path));
    let server = match task {
        None => "llama-server",
        Some(Task::Embedding) => "llama-server --embeddings",
        Some(Task::Reranking) => "llama-server --reranking",
    };
    let embeds = task == Some(Task::Embedding);
    Some(match (runtime, location) {
        (Runtime::Vllm, _) => format!("vllm serve {model}"),
        (Runtime::Transformers, _) if embeds => {
            format!("sentence_transformers.SentenceTransformer({literal})")
        }
        (Runtime::Transformers, _) => format!("transformers.pipeline(model={literal})"),
        (Runtime::LlamaCpp, Location::Hub(_)) => {
            format!("{server} --hf-repo {model} --hf-file {weights}")
        }
        // A lone file comes without its Modelfile.
        (Runtime::LlamaCpp | Runtime::Ollama, Location::File(_)) => {
            format!("{server} --model {weights}")
        }
        (Runtime::LlamaCpp, _) => match projector {
            Some(path) => format!("{server} --model {weights} --mmproj {}", file(path)?),
            None => format!("{server} --model {weights}"),
        },
        (Runtime::Ollama, _) => {
            let text = if embeds { " 'A text to embed'" } else { "" };
            format!(
                "ollama create quantized --file {} && ollama run quantized{text}",
                file("Modelfile")?
            )
        }
        (Runtime::Mlx, _) => format!("mlx_lm.chat --model {model}"),
        (Runtime::Burn, _) => {
            let path = json!(location.of_file("model.bpk"));
            format!("model.load_from(&mut BurnpackStore::from_file({path}))")
        }
        // These read no repository, so its files have to be fetched first.
        (Runtime::Candle | Runtime::Pytorch | Runtime::Ort, Location::Hub(_)) => {
            return command(Some(runtime), runtimes, task, paths, &Location::here());
        }
        (Runtime::Candle, _) => format!("quantd::load({literal}, &Device::Cpu)"),
        (Runtime::Ort, _) => {
            format!("onnxruntime.InferenceSession({})", json!(location.of_file(onnx::MODEL)))
        }
        (Runtime::Pytorch, _) => format!("quantd.load_into(model, {literal})"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_path_stays_one_word() {
        let line = |runtime, location| {
            command(Some(runtime), &[], None, &["model.gguf", "Modelfile"], &location).unwrap()
        };
        let folder = |name: &str| Location::Folder(name.into());
        assert_eq!(line(Runtime::Vllm, folder("a b; rm x")), "vllm serve 'a b; rm x'");
        assert_eq!(line(Runtime::Mlx, folder("-x")), "mlx_lm.chat --model ./-x");
        assert_eq!(line(Runtime::LlamaCpp, folder("out/")), "llama-server --model out/model.gguf");
        assert_eq!(
            line(Runtime::Ollama, Location::File("a.gguf".into())),
            "llama-server --model a.gguf"
        );
        assert_eq!(line(Runtime::Pytorch, folder("a\"b")), r#"quantd.load_into(model, "a\"b")"#);
    }
}
