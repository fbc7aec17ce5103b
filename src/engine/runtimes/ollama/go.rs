//! Writes a chat format as a Go template.

use std::collections::BTreeMap;

use super::chat_format::{ChatFormat, Gap, TOOLS, ToolList};
use super::probes::ChatPiece;
use crate::engine::chat::TODAY;

/// What Ollama looks for in a template to know how the model's output is to be parsed.
#[derive(Default)]
pub struct Tags<'a> {
    pub thinking: Option<[&'a str; 2]>,
    pub tool_call: Option<&'a str>,
}

/// What is to be written in each of the cases that were tried.
type Cases<'a> = Vec<(&'a Gap, String)>;
/// A Go condition, and whether it holds in a case.
type Condition = (&'static str, fn(&Gap) -> bool);

const CONDITIONS: [Condition; 4] = [
    ("$.Tools", |gap| gap.mode.has_tools),
    ("$.IsThinkSet", |gap| gap.mode.thinks.is_some()),
    ("$.Think", |gap| gap.mode.thinks == Some(true)),
    ("$latest", |gap| gap.is_latest),
];

/// Quotes a user's text as a Go constant, which can end neither an action nor the Modelfile's quotes.
fn constant(text: &str) -> String {
    let escape = |character: char| match character {
        '\n' => r"\n".to_owned(),
        '"' | '\\' => format!(r"\{character}"),
        ' '..='~' => character.to_string(),
        _ if character.is_alphanumeric() => character.to_string(),
        _ => format!(r"\U{:08x}", u32::from(character)),
    };
    if text.is_empty() {
        String::new()
    } else {
        format!("{{{{ \"{}\" }}}}", String::from_iter(text.chars().map(escape)))
    }
}

fn gap_text(text: &str) -> String {
    let dated =
        |part: &str| Vec::from_iter(part.split(TODAY).map(constant)).join("{{ currentDate }}");
    Vec::from_iter(text.split(TOOLS).map(dated)).join("{{ template \"tools\" $.Tools }}")
}

/// Writes nested `if`s that select each case's text, and tests only conditions that matter.
fn choose(cases: Cases, conditions: &[Condition]) -> String {
    let all_agree = cases.iter().all(|(_, text)| *text == cases[0].1);
    let Some(((condition, holds), others)) = conditions.split_first().filter(|_| !all_agree) else {
        return cases[0].1.clone();
    };
    let (yes, no): (Cases, Cases) = cases.iter().cloned().partition(|(gap, _)| holds(gap));
    if yes.is_empty() || no.is_empty() {
        return choose(cases, others);
    }
    match [yes, no].map(|cases| choose(cases, others)) {
        [yes, no] if yes == no => yes,
        [yes, no] => format!("{{{{ if {condition} }}}}{yes}{{{{ else }}}}{no}{{{{ end }}}}"),
    }
}

impl ChatFormat {
    /// Writes the gap before a piece, and then `content`.
    fn piece(&self, next: ChatPiece, content: &str) -> String {
        let mut by_earlier = BTreeMap::<_, Cases>::new();
        for (gap, text) in self.gaps.iter().filter(|(gap, _)| gap.next == next) {
            by_earlier.entry(gap.after).or_default().push((gap, gap_text(text)));
        }
        let branches = by_earlier.into_iter().map(|(after, cases)| {
            format!(
                "{{{{- if eq $after \"{after:?}\" }}}}{}{{{{ end }}}}\n",
                choose(cases, &CONDITIONS)
            )
        });
        format!("{}{{{{- $after = \"{next:?}\" }}}}{content}", String::from_iter(branches))
    }

    fn message(&self, piece: ChatPiece) -> String {
        let like = match piece {
            ChatPiece::Prefill => ChatPiece::Answer,
            ChatPiece::LaterSystem => ChatPiece::System,
            other => other,
        };
        let is_trimmed = self.trimmed.contains(&like);
        self.piece(
            piece,
            if is_trimmed { "{{ template \"trim\" .Content }}" } else { "{{ .Content }}" },
        )
    }

    /// If the template has no place for a later system message, it is appended to the one before.
    fn later_system(&self) -> String {
        match self.gaps.keys().any(|gap| gap.next == ChatPiece::LaterSystem) {
            true => self.message(ChatPiece::LaterSystem),
            false if self.moves_system => String::new(),
            false => "{{- \"\\n\\n\" }}{{ .Content }}".to_owned(),
        }
    }

    /// Writes the thinking where the template shows it. Reading it through `$_` keeps Ollama from
    /// looking for its tags here.
    fn thought(&self) -> String {
        if !self.shows_thought.values().any(|&is_shown| is_shown) {
            return String::new();
        }
        let setting = |(case, is_shown)| (case, format!("{{{{ $shown = {is_shown} }}}}"));
        let setting = choose(self.shows_thought.iter().map(setting).collect(), &CONDITIONS);
        let thought = self.piece(ChatPiece::Thought, "{{ $_.Thinking }}");
        format!(
            "{{{{- $shown := false }}}}{setting}\n{{{{- if and $shown $_.Thinking }}}}\n{thought}\n{{{{- end }}}}"
        )
    }

    pub fn has_json_arguments(&self) -> bool {
        self.gaps.keys().any(|gap| gap.next == ChatPiece::Arguments)
    }

    fn calls(&self) -> String {
        let arguments = if self.has_json_arguments() {
            self.piece(ChatPiece::Arguments, "{{ template \"json\" (json .Function.Arguments) }}")
        } else {
            let value = "{{ if eq (printf \"%T\" $value) \"string\" }}{{ $value }}{{ else }}{{ template \"json\" (json $value) }}{{ end }}";
            let pair =
                [self.piece(ChatPiece::Key, "{{ $key }}"), self.piece(ChatPiece::Value, value)]
                    .join("\n");
            format!("{{{{- range $key, $value := .Function.Arguments }}}}\n{pair}\n{{{{- end }}}}")
        };
        let name = self.piece(ChatPiece::Call, "{{ .Function.Name }}");
        format!("{{{{- range $_.ToolCalls }}}}\n{name}\n{arguments}\n{{{{- end }}}}")
    }

    pub fn go_template(&self, tags: &Tags) -> String {
        let line = |line: &str| match line {
            "@System" if self.moves_system => String::new(),
            "@System" => self.message(ChatPiece::System),
            "@LaterSystem" => self.later_system(),
            "@User" if self.moves_system => {
                let system = self.piece(ChatPiece::System, "{{ $.System }}");
                format!(
                    "{{{{- if and $latest $.System }}}}\n{system}\n{{{{- end }}}}\n{}",
                    self.message(ChatPiece::User)
                )
            }
            "@User" => self.message(ChatPiece::User),
            "@Result" => self.message(ChatPiece::Result),
            "@Answer" if self.shows_preamble => self.message(ChatPiece::Answer),
            "@Answer" => format!(
                "{{{{- if not $_.ToolCalls }}}}\n{}\n{{{{- end }}}}",
                self.message(ChatPiece::Answer)
            ),
            "@Prefill" => self.message(ChatPiece::Prefill),
            "@Thought" => self.thought(),
            "@Call" => self.tools.as_ref().map(|_| self.calls()).unwrap_or_default(),
            "@End" => self.piece(ChatPiece::End, ""),
            other => other.to_owned(),
        };
        let mut parts = vec![tags.hints()];
        parts.extend((!self.trimmed.is_empty()).then(|| include_str!("trim.gotmpl").to_owned()));
        parts.extend(self.tools.iter().flat_map(ToolList::definitions));
        parts.extend(include_str!("messages.gotmpl").lines().map(line));
        let parts = parts.iter().map(|part| part.trim_end()).filter(|part| !part.is_empty());
        Vec::from_iter(parts).join("\n")
    }
}

impl ToolList {
    fn definitions(&self) -> [String; 3] {
        let json = |name, indent: Option<usize>| {
            include_str!("json.gotmpl")
                .replace("@name", name)
                .replace("@indent", &" ".repeat(indent.unwrap_or(0)))
        };
        let list = include_str!("tools.gotmpl").replace("@is_whole", &self.is_whole.to_string());
        [
            json("json", None),
            json("tool", self.indent),
            list.replace("@separator", &constant(&self.separator)),
        ]
    }
}

impl Tags<'_> {
    /// Writes a branch that never runs, from which Ollama reads the tags. They need no quoting.
    fn hints(&self) -> String {
        let thinking = self.thinking.map(|[open, close]| {
            format!("{{{{ if true }}}}{open}{{{{ .Thinking }}}}{close}{{{{ end }}}}")
        });
        let call = self.tool_call.map(|tag| format!("{{{{ if .ToolCalls }}}}{tag} {{{{ end }}}}"));
        match String::from_iter(thinking.into_iter().chain(call)) {
            hints if hints.is_empty() => hints,
            hints => format!(
                "{{{{- if false }}}}{{{{ range .Messages }}}}{hints}{{{{ end }}}}{{{{ end }}}}"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_text_ends_its_constant_or_the_modelfiles_quotes() {
        let written = constant("\"\"\"\n{{ . }}\\\u{200b}é");
        assert_eq!(written, r#"{{ "\"\"\"\n{{ . }}\\\U0000200bé" }}"#);
    }
}
