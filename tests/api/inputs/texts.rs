//! Texts that are data sets, and the chat templates that make text of them.

use serde_json::{Value, json};

use crate::support::client::{assert_problem, body, field_of_each, succeeded};
use crate::support::server::Server;
use crate::support::tiny::{Tiny, calibrated, merged, prose};

const TEMPLATE: &str = "{% for m in messages %}<{{ m.role }}>{{ m.content.strip() }}{{ eos_token }}{% endfor %}\
                        {% if add_generation_prompt %}<assistant>{% endif %}";

fn chatting(template: &str) -> Tiny {
    let mut tiny = Tiny::new("llama");
    let settings = json!({"chat_template": template, "eos_token": {"content": "~"}});
    tiny.0.insert("tokenizer_config.json", settings.to_string().into());
    tiny
}

fn lines(records: impl Iterator<Item = Value>) -> String {
    records.map(|record| format!("{record}\r\n")).collect()
}

#[test]
fn records_give_the_result_of_the_text_that_they_stand_for() {
    let server = Server::start();
    let checkpoint = chatting(TEMPLATE).upload(&server);
    let quality = |text: &str| {
        let options = json!({"evaluation_text": text, "sequence_length": 32, "effort": "fast"});
        let mut quality = server.run_on(&checkpoint, &options)["model_quality"].clone();
        let data_set = quality.as_object_mut().unwrap().remove("data_set");
        assert_eq!(data_set.is_some(), text.contains('{'));
        quality
    };
    let said = ["a", "\"b\""].map(|topic| prose(topic, 5).trim().to_owned());
    let chats = String::from_iter(said.iter().map(|text| format!("<user>{text}~<assistant>é~")));
    let messages = said.iter().map(|text| {
        json!({"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": " é"}]})
    });
    let turns = said.iter().map(|text| {
        json!({"id": 1, "conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "é"}]})
    });
    let expected = quality(&chats);
    assert_eq!(quality(&format!("\u{feff}{}\n", lines(messages.clone()))), expected);
    assert_eq!(quality(&format!("{:#}", Value::from_iter(turns))), expected);
    let documents = lines(said.iter().map(|text| json!({"text": text})));
    assert_eq!(quality(&documents), quality(&(said.join("\n\n") + "\n\n")));
    assert_ne!(quality(&documents), expected);

    let files = |text: String| {
        let options = calibrated(json!({"calibration": text, "sequence_length": 32}));
        server.run_on(&checkpoint, &options)["files"].clone()
    };
    assert_eq!(files(lines(messages)), files(chats));
}

#[test]
fn a_bad_record_is_named() {
    let server = Server::start();
    let good = json!({"text": prose("good", 9)});
    let chat = json!({"messages": [{"role": "tool", "content": "x"}]});
    for (tiny, second, words) in [
        (Tiny::new("llama"), "{\"text\": \"cut".to_owned(), "line 2"),
        (Tiny::new("llama"), "{\"body\": \"x\"}".to_owned(), "record 2 has none of `text`"),
        (Tiny::new("llama"), "\0".to_owned(), "a NUL at byte"),
        (Tiny::new("llama"), chat.to_string(), "no chat template"),
        (chatting("{{ raise_exception('no tools') }}"), chat.to_string(), "no tools"),
    ] {
        let options = calibrated(json!({"calibration": format!("{good}\n{second}")}));
        assert_problem(tiny.send(&server, "/jobs", &options), 422, "invalid_option", &[words]);
    }
    let plan = |text: String| {
        body(
            Tiny::new("llama").send(&server, "/plans", &calibrated(json!({"calibration": text}))),
            200,
        )
    };
    assert_eq!(plan(format!("# A title\n{good}\n{good}"))["runnable"], false);
    assert_eq!(plan(merged(good, chat).to_string())["runnable"], true);
}

#[test]
fn a_chat_model_samples_conversations_and_a_runaway_template_fails_alone() {
    let server = Server::start();
    let options = calibrated(json!({"sequence_length": 32}));
    let run = |tiny: Tiny| succeeded(body(tiny.send(&server, "/jobs?wait=60", &options), 202));
    let weights = |job: &Value| job["files"][0]["sha256"].clone();
    let plain = weights(&run(Tiny::new("llama")));
    assert_ne!(weights(&run(chatting(TEMPLATE))), plain);

    let chat = json!({"messages": [{"role": "user", "content": prose("chat", 9)}]});
    for runaway in [
        "{% set n = namespace(s='a' * 99999999) %}{% for _ in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "{% if %}",
    ] {
        let request = merged(options.clone(), json!({"calibration": chat.to_string()}));
        assert_eq!(chatting(runaway).send(&server, "/jobs", &request).status(), 422, "{runaway}");
    }
    let job = run(chatting("{% if %}"));
    assert!(field_of_each(&job["warnings"], "code").contains(&"no_sampled_chats"));
    assert_eq!(weights(&job), plain);
}
