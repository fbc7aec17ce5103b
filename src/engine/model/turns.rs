//! Has a chat model write both sides of a conversation, as Magpie (Xu et al., 2024) does: it is given
//! the template's tokens between the turns, and samples the rest.

use std::collections::VecDeque;

use serde_json::json;

use super::Tokenizer;
use crate::engine::base::error::Result;
use crate::engine::chat::{Chat, Template, around, unusable};

/// A model that was trained on its answers alone may never end a question.
const MAX_QUESTION_TOKENS: usize = 48;

/// A template's tokens. None of the three is empty.
#[derive(Clone)]
pub struct Turns {
    opening: Vec<u32>,
    to_answer: Vec<u32>,
    to_question: Vec<u32>,
}

pub struct Conversation<'a> {
    turns: &'a Turns,
    given: VecDeque<u32>,
    /// This is `None` while the model answers.
    question_tokens: Option<usize>,
}

impl Turns {
    pub fn new(template: &Template, tokenizer: &Tokenizer) -> Result<Self> {
        let marks = ["First question", "Its answer", "Second question"];
        let roles = ["user", "assistant", "user"].into_iter().zip(marks);
        let messages = roles.map(|(role, content)| json!({"role": role, "content": content}));
        let text = template.render(&[Chat::new(&messages.collect(), true)])?.remove(0);
        let text = text.map_err(|problem| unusable(&problem))?;
        let parts = around(&text, &marks).ok_or_else(|| unusable("it leaves out messages"))?;
        let encoded = tokenizer.encode(&[parts[0], parts[3], parts[2]])?.texts;
        let marked =
            encoded.try_into().ok().filter(|all: &[Vec<_>; 3]| !all.iter().any(Vec::is_empty));
        let [opening, to_answer, to_question] =
            marked.ok_or_else(|| unusable("it does not mark where turns begin"))?;
        Ok(Self { opening, to_answer, to_question })
    }

    /// Shortens the opening for sequences of `length` tokens, which a long system prompt would
    /// fill.
    pub fn within(&self, length: usize) -> Self {
        let mut turns = self.clone();
        turns.opening.drain(1..self.opening.len().saturating_sub(length / 4).max(1));
        turns
    }

    /// The tokens of a chat whose messages are questions and answers in turn.
    pub fn chat(&self, messages: &[Vec<u32>]) -> Vec<u32> {
        let marks = [&self.to_answer, &self.to_question].into_iter().cycle();
        let turns = messages.iter().zip(marks).flat_map(|(message, mark)| [message, mark]);
        [&self.opening].into_iter().chain(turns).flatten().copied().collect()
    }

    pub fn begin(&self) -> Conversation<'_> {
        Conversation { turns: self, given: self.opening.clone().into(), question_tokens: Some(0) }
    }
}

impl Conversation<'_> {
    /// The next token, for which the model proposes `sampled`.
    pub fn next(&mut self, sampled: u32) -> u32 {
        let Turns { to_answer, to_question, .. } = self.turns;
        if self.given.is_empty() {
            self.question_tokens = match self.question_tokens {
                Some(count) if count == MAX_QUESTION_TOKENS || sampled == to_answer[0] => {
                    self.given.extend(to_answer);
                    None
                }
                None if sampled == to_question[0] => {
                    self.given.extend(to_question);
                    Some(0)
                }
                count => count.map(|count| count + 1),
            };
        }
        self.given.pop_front().unwrap_or(sampled)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_template_takes_over_where_the_model_ends_a_turn_or_asks_for_too_long() {
        let turns = Turns { opening: vec![1, 2], to_answer: vec![9, 3], to_question: vec![9, 2] };
        assert_eq!(turns.chat(&[vec![5], vec![6, 7]]), [1, 2, 5, 9, 3, 6, 7, 9, 2]);
        let mut conversation = turns.begin();
        let written = [7, 7, 5, 9, 7, 6, 9, 7].map(|sampled| conversation.next(sampled));
        assert_eq!(written, [1, 2, 5, 9, 3, 6, 9, 2]);
        let endless = [5; MAX_QUESTION_TOKENS + 3].map(|sampled| conversation.next(sampled));
        assert_eq!(endless[MAX_QUESTION_TOKENS - 1..], [5, 9, 3, 5]);
    }
}
