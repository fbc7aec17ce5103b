//! Writes a chat format as a Go template, which fails on any chat that the format does not hold.

use std::collections::{BTreeMap, BTreeSet};

use super::chat_format::{ChatFormat, Gap, Trim};
use super::probes::{ChatPiece, TAGGED_THOUGHTS, THOUGHT_END, THOUGHTS};
use crate::engine::chat::TODAY;

/// What is to be written in each of the cases that were tried.
type Cases<'a> = Vec<(&'a Gap, String)>;
/// A Go condition, and whether it holds in a case.
type Condition = (&'static str, fn(&Gap) -> bool);

const CONDITIONS: [Condition; 3] = [
    ("$.IsThinkSet", |gap| gap.thinks.is_some()),
    ("$.Think", |gap| gap.thinks == Some(true)),
    ("$latest", |gap| gap.is_latest),
];
const REFUSE: &str = "{{- template \"refuse\" . }}";
const UNTRIMMED: [Trim; 2] = [Trim::Nothing; 2];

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

/// Writes a template that fails. Go has no function for that, but its error quotes the name of a missing
/// template. The message needs no quoting.
pub fn refusal(message: &str) -> String {
    format!("{{{{ template \"{message}\" $.Messages }}}}")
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

fn trimmer_name([start, end]: [Trim; 2]) -> String {
    format!("trim {start:?} {end:?}")
}

fn trimmer(trims: [Trim; 2]) -> String {
    let [start, end] = trims.map(|trim| match trim {
        // No byte has this value.
        Trim::Nothing => "256",
        Trim::Newlines => "10",
        Trim::Whitespace => "9 10 13 32",
    });
    let named = include_str!("trim.gotmpl").replace("@name", &trimmer_name(trims));
    named.replace("@start", start).replace("@end", end)
}

/// Writes a branch that never runs, from which Ollama reads the tags. They need no quoting.
fn thinking_hint([open, close]: [&str; 2]) -> String {
    format!(
        "{{{{- if false }}}}{{{{ range .Messages }}}}{{{{ if true }}}}{open}{{{{ .Thinking }}}}{close}{{{{ end }}}}{{{{ end }}}}{{{{ end }}}}"
    )
}

impl ChatFormat {
    /// Writes the gap before a piece, and then the value of the Go expression `content`.
    fn piece(&self, next: ChatPiece, content: &str) -> String {
        let mut by_earlier = BTreeMap::<_, Cases>::new();
        for (gap, filling) in self.gaps.iter().filter(|(gap, _)| gap.next == next) {
            let text = Vec::from_iter(filling.text.split(TODAY).map(constant));
            let content = match filling.trims {
                _ if next == ChatPiece::End => String::new(),
                UNTRIMMED => format!("{{{{ {content} }}}}"),
                trims => format!("{{{{ template \"{}\" {content} }}}}", trimmer_name(trims)),
            };
            let written = text.join("{{ currentDate }}") + &content;
            by_earlier.entry(gap.after).or_default().push((gap, written));
        }
        if by_earlier.is_empty() {
            return REFUSE.to_owned();
        }
        let branches = by_earlier.into_iter().map(|(after, cases)| {
            format!("if eq $after \"{after:?}\" }}}}{}\n{{{{- else ", choose(cases, &CONDITIONS))
        });
        let branches = String::from_iter(branches);
        format!("{{{{- {branches}}}}}{REFUSE}{{{{ end }}}}{{{{ $after = \"{next:?}\" }}}}")
    }

    /// Writes the thinking where the template shows it. Reading it through `$_` keeps Ollama from
    /// looking for its tags here.
    fn thought(&self) -> String {
        if self.left_out.contains(&THOUGHTS) {
            return format!("{{{{- if $_.Thinking }}}}{REFUSE}{{{{ end }}}}");
        }
        if !self.shows_thought.values().any(|&is_shown| is_shown) {
            return String::new();
        }
        let setting = |(case, is_shown)| (case, format!("{{{{ $shown = {is_shown} }}}}"));
        let setting = choose(self.shows_thought.iter().map(setting).collect(), &CONDITIONS);
        let thought = self.piece(ChatPiece::Thought, "$_.Thinking");
        format!(
            "{{{{- $shown := false }}}}{setting}\n{{{{- if and $shown $_.Thinking }}}}\n{thought}\n{{{{- end }}}}"
        )
    }

    fn line(&self, line: &str) -> String {
        let message = |piece| self.piece(piece, ".Content");
        match line {
            "@System" if self.moves_system => String::new(),
            "@System" => message(ChatPiece::System),
            "@LaterSystem" => message(ChatPiece::LaterSystem),
            "@User" if self.moves_system => {
                let system = self.piece(ChatPiece::System, "$.System");
                let user = message(ChatPiece::User);
                format!("{{{{- if and $latest $.System }}}}\n{system}\n{{{{- end }}}}\n{user}")
            }
            "@User" => message(ChatPiece::User),
            // Ollama cuts a long chat at any message. One more is cut if the template has no place for it.
            "@FirstAnswer" if !self.takes_first_answer() => {
                "{{- if eq $after \"Start\" \"System\" }}{{ continue }}{{ end }}".to_owned()
            }
            "@Thought" => self.thought(),
            "@Prefill" => message(ChatPiece::Prefill),
            "@TaggedThought" if self.left_out.contains(&TAGGED_THOUGHTS) => {
                let here = format!("printf \"%.{}s\" (slice $_.Content $at)", THOUGHT_END.len());
                format!(
                    "{{{{- range $at := len .Content }}}}{{{{ if eq ({here}) \"{THOUGHT_END}\" }}}}{REFUSE}{{{{ end }}}}{{{{ end }}}}"
                )
            }
            "@FirstAnswer" | "@TaggedThought" => String::new(),
            "@Answer" => message(ChatPiece::Answer),
            "@Refuse" => REFUSE.to_owned(),
            "@End" => self.piece(ChatPiece::End, ""),
            other => other.to_owned(),
        }
    }

    /// With `thinking` tags, Ollama tells the model's thinking from its answer. `failure` is the error for
    /// a chat that the format does not hold.
    pub fn go_template(&self, thinking: Option<[&str; 2]>, failure: &str) -> String {
        let mut parts = Vec::from_iter(thinking.map(thinking_hint));
        parts.push(format!(
            "{{{{- define \"refuse\" }}}}{{{{ template \"{failure}\" . }}}}{{{{ end }}}}"
        ));
        let trims = BTreeSet::from_iter(self.gaps.values().map(|filling| filling.trims));
        parts.extend(trims.into_iter().filter(|&trims| trims != UNTRIMMED).map(trimmer));
        parts.extend(include_str!("messages.gotmpl").lines().map(|line| self.line(line)));
        let parts = parts.iter().map(|part| part.trim_end()).filter(|part| !part.is_empty());
        Vec::from_iter(parts).join("\n")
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
