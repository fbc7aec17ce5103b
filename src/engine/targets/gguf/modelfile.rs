//! A Modelfile, for `ollama create`. Ollama's templates are Go's and not Jinja's, so the usual chat
//! formats are told by their markers. No text of the model's own is copied into it.

use crate::engine::containers::gguf::Metadata;

struct ChatFormat {
    markers: &'static [&'static str],
    template: &'static str,
    stop: &'static str,
}

/// The first whose markers the model's template has applies.
const FORMATS: &[ChatFormat] = &[
    // Phi-4.
    ChatFormat {
        markers: &["<|im_sep|>"],
        template: "{{ range .Messages }}<|im_start|>{{ .Role }}<|im_sep|>{{ .Content }}<|im_end|>{{ end }}\
                   <|im_start|>assistant<|im_sep|>",
        stop: "<|im_end|>",
    },
    // Mistral's newer models.
    ChatFormat {
        markers: &["[SYSTEM_PROMPT]"],
        template: "{{ range .Messages }}{{ if eq .Role \"system\" }}[SYSTEM_PROMPT]{{ .Content }}[/SYSTEM_PROMPT]\
                   {{ else if eq .Role \"user\" }}[INST]{{ .Content }}[/INST]{{ else }}{{ .Content }}</s>{{ end }}{{ end }}",
        stop: "[INST]",
    },
    ChatFormat {
        markers: &["<|im_start|>"],
        template: "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n",
        stop: "<|im_end|>",
    },
    ChatFormat {
        markers: &["<|start_header_id|>"],
        template: "{{ range .Messages }}<|start_header_id|>{{ .Role }}<|end_header_id|>\n\n{{ .Content }}<|eot_id|>{{ end }}\
                   <|start_header_id|>assistant<|end_header_id|>\n\n",
        stop: "<|eot_id|>",
    },
    ChatFormat {
        markers: &["<start_of_turn>"],
        template: "{{ range .Messages }}<start_of_turn>{{ if eq .Role \"assistant\" }}model{{ else }}user{{ end }}\n\
                   {{ .Content }}<end_of_turn>\n{{ end }}<start_of_turn>model\n",
        stop: "<end_of_turn>",
    },
    ChatFormat {
        markers: &["[INST]"],
        template: "[INST] {{ if .System }}{{ .System }}\n\n{{ end }}{{ .Prompt }} [/INST]{{ if .Response }} {{ .Response }}</s>{{ end }}",
        stop: "[INST]",
    },
    // Gemma 4.
    ChatFormat {
        markers: &["<|turn>"],
        template: "{{ range .Messages }}<|turn>{{ if eq .Role \"assistant\" }}model{{ else }}{{ .Role }}{{ end }}\n\
                   {{ .Content }}<turn|>\n{{ end }}<|turn>model\n",
        stop: "<turn|>",
    },
    // Granite.
    ChatFormat {
        markers: &["<|start_of_role|>"],
        template: "{{ range .Messages }}<|start_of_role|>{{ .Role }}<|end_of_role|>{{ .Content }}<|end_of_text|>\n{{ end }}\
                   <|start_of_role|>assistant<|end_of_role|>",
        stop: "<|end_of_text|>",
    },
    // DeepSeek.
    ChatFormat {
        markers: &["<｜User｜>"],
        template: "{{ range .Messages }}{{ if eq .Role \"user\" }}<｜User｜>{{ .Content }}<｜Assistant｜>{{ else }}{{ .Content }}\
                   {{ if eq .Role \"assistant\" }}<｜end▁of▁sentence｜>{{ end }}{{ end }}{{ end }}",
        stop: "<｜end▁of▁sentence｜>",
    },
    // MiniMax.
    ChatFormat {
        markers: &["]~b]"],
        template: "]~!b[{{ range .Messages }}]~b]{{ if eq .Role \"assistant\" }}ai{{ else }}{{ .Role }}{{ end }}\n\
                   {{ .Content }}[e~[\n{{ end }}]~b]ai\n<think>\n",
        stop: "[e~[",
    },
    // GLM-4.5 and GLM-4.6.
    ChatFormat {
        markers: &["[gMASK]<sop>", "<|user|>\n", "<think>"],
        template: "[gMASK]<sop>{{ range .Messages }}<|{{ .Role }}|>\n{{ if eq .Role \"assistant\" }}<think></think>\n{{ end }}\
                   {{ .Content }}{{ end }}<|assistant|>",
        stop: "<|user|>",
    },
    // GLM-4.7.
    ChatFormat {
        markers: &["[gMASK]<sop>", "<think>"],
        template: "[gMASK]<sop>{{ range .Messages }}<|{{ .Role }}|>{{ if eq .Role \"assistant\" }}</think>{{ end }}\
                   {{ .Content }}{{ end }}<|assistant|><think>",
        stop: "<|user|>",
    },
    // Phi-3.
    ChatFormat {
        markers: &["<|end|>\n"],
        template: "{{ range .Messages }}<|{{ .Role }}|>\n{{ .Content }}<|end|>\n{{ end }}<|assistant|>\n",
        stop: "<|end|>",
    },
];

pub fn modelfile(weights: &str, metadata: &Metadata) -> String {
    let jinja = metadata.text("tokenizer.chat_template").unwrap_or_default();
    let is_used = |format: &&ChatFormat| format.markers.iter().all(|marker| jinja.contains(marker));
    let chat = match FORMATS.iter().find(is_used) {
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
