//! A Modelfile, for `ollama create`. Ollama's templates are Go's and not Jinja's, so the usual chat
//! formats are told by their markers. No text of the model's own is copied into it.

use crate::engine::containers::gguf::Metadata;

struct ChatFormat {
    marker: &'static str,
    template: &'static str,
    stop: &'static str,
}

const FORMATS: [ChatFormat; 4] = [
    ChatFormat {
        marker: "<|im_start|>",
        template: "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n",
        stop: "<|im_end|>",
    },
    ChatFormat {
        marker: "<|start_header_id|>",
        template: "{{ range .Messages }}<|start_header_id|>{{ .Role }}<|end_header_id|>\n\n{{ .Content }}<|eot_id|>{{ end }}\
                   <|start_header_id|>assistant<|end_header_id|>\n\n",
        stop: "<|eot_id|>",
    },
    ChatFormat {
        marker: "<start_of_turn>",
        template: "{{ range .Messages }}<start_of_turn>{{ if eq .Role \"assistant\" }}model{{ else }}user{{ end }}\n\
                   {{ .Content }}<end_of_turn>\n{{ end }}<start_of_turn>model\n",
        stop: "<end_of_turn>",
    },
    ChatFormat {
        marker: "[INST]",
        template: "[INST] {{ if .System }}{{ .System }}\n\n{{ end }}{{ .Prompt }} [/INST]{{ if .Response }} {{ .Response }}</s>{{ end }}",
        stop: "[INST]",
    },
];

pub fn modelfile(weights: &str, metadata: &Metadata) -> String {
    let jinja = metadata.text("tokenizer.chat_template").unwrap_or_default();
    let chat = match FORMATS.iter().find(|format| jinja.contains(format.marker)) {
        Some(ChatFormat { template, stop, .. }) => {
            format!("TEMPLATE \"\"\"{template}\"\"\"\nPARAMETER stop \"{stop}\"\n")
        }
        None if jinja.is_empty() => String::new(),
        None => {
            "# quantd does not know this chat format. If Ollama does not either, add a TEMPLATE.\n"
                .to_owned()
        }
    };
    format!("FROM ./{weights}\n{chat}")
}
