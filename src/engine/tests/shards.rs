//! Where results are cut into files by default.

use std::io;
use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::harness;
use crate::engine::checkpoint::InputFile;
use crate::engine::io::Source;
use crate::engine::plan::{Hardware, Plan};

const MIB: u64 = 1 << 20;

/// Planning reads only headers, so the weights need not exist.
struct HeaderOnly {
    header: Vec<u8>,
    data_bytes: u64,
}

impl Source for HeaderOnly {
    fn size(&self) -> u64 {
        self.header.size() + self.data_bytes
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.header.read_at(offset, buffer)
    }

    fn readable(&self) -> u64 {
        self.header.size()
    }
}

/// Takes the name of each matrix, and how many MiB it has in BF16.
fn shard(path: String, matrices: impl Iterator<Item = (String, u64)>) -> InputFile {
    let (mut entries, mut end) = (Map::new(), 0);
    for (name, size) in matrices {
        let (shape, offsets) = ([size * 128, 4096], [end, end + size * MIB]);
        entries.insert(name, json!({"dtype": "BF16", "shape": shape, "data_offsets": offsets}));
        end = offsets[1];
    }
    let text = Value::Object(entries).to_string();
    let header = [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    InputFile { path, source: Arc::new(HeaderOnly { header, data_bytes: end }) }
}

/// Plans a cast that keeps the sizes, which are in MiB.
fn plan(shards: &[Vec<u64>], mut options: Value) -> Plan {
    let file = |(number, sizes): (usize, &Vec<u64>)| {
        let named = |(index, &size)| (format!("m{number:04}.{index:04}.weight"), size);
        let path = format!("model-{:05}-of-{:05}.safetensors", number + 1, shards.len());
        shard(path, sizes.iter().enumerate().map(named))
    };
    options["scheme"] = json!("f16");
    let files = shards.iter().enumerate().map(file).collect();
    harness::plan_on(Hardware::default(), files, &options).unwrap()
}

fn tensors_per_file(plan: &Plan) -> Vec<usize> {
    plan.files.iter().map(|file| file.tensors.len()).filter(|&count| count > 0).collect()
}

#[test]
fn one_file_stays_one_and_small_shards_stay_as_they_are() {
    assert_eq!(tensors_per_file(&plan(&[vec![100; 40]], json!({}))), [40]);
    assert_eq!(tensors_per_file(&plan(&[vec![10; 9], vec![10; 3]], json!({}))), [9, 3]);
}

#[test]
fn large_shards_are_cut_evenly_and_listed_in_the_index() {
    let cut = plan(&[vec![25; 64], vec![25; 64]], json!({}));
    assert_eq!(tensors_per_file(&cut), [4; 32]);
    assert_eq!(cut.files[31].path, "model-00032-of-00032.safetensors");
    assert_eq!(cut.files[32].path, "model.safetensors.index.json");
    let with_embedding = [[vec![256], vec![16; 8]].concat(), vec![16; 4]];
    assert_eq!(tensors_per_file(&plan(&with_embedding, json!({}))), [1, 4, 4, 4]);
}

#[test]
fn a_given_size_replaces_the_default() {
    let options = json!({"max_shard_bytes": 1000 * MIB});
    assert_eq!(tensors_per_file(&plan(&[vec![25; 64], vec![25; 64]], options)), [40, 24, 40, 24]);
}

#[test]
fn the_default_never_passes_the_limit_on_files() {
    for (small, expected) in [(989, 999), (999, 1000), (1100, 1101)] {
        let shards = [vec![vec![100; 900]], vec![vec![1]; small]].concat();
        assert_eq!(tensors_per_file(&plan(&shards, json!({}))).len(), expected, "{small}");
    }
}

#[test]
fn matrices_with_one_global_scale_stay_in_one_file() {
    let file = |number: u64| {
        let names = (3 * number..3 * number + 3).flat_map(|layer| {
            ["down", "gate", "up"].map(|it| format!("model.layers.{layer}.mlp.{it}_proj.weight"))
        });
        shard(format!("model-0000{}-of-00002.safetensors", number + 1), names.map(|it| (it, 512)))
    };
    let options = json!({"scheme": "nvfp4", "effort": "fast", "format": "compressed-tensors"});
    let config = InputFile { path: "config.json".into(), source: Arc::new(b"{}".to_vec()) };
    let plan = harness::plan_on(Hardware::default(), vec![config, file(0), file(1)], &options);
    assert_eq!(tensors_per_file(&plan.unwrap()), [1, 2].repeat(6));
}
