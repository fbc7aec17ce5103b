// The model that the user has chosen. Its files are planned from their headers, and then uploaded.

import { call } from "./api.js";

const PART_BYTES = 32 << 20;
const MAX_PARTS = 10000;
const PARALLEL_PARTS = 3;
const TRIES = 6;
const MAX_HEADER_BYTES = 100e6;
const SAFETENSORS = /\.safetensors$/i;
const USED_BESIDE = /imatrix|adapter_model\.|adapters\.|trainable|non_lora|projector|extra_embed|vit\./i;
const LITTER = /(^|\/)(\.git|\.cache)\//;
const OTHER_WEIGHTS = /\.(bin|pt|pth|ckpt|gguf|h5|msgpack|onnx|onnx_data|ot|tflite)$/i;
// sentence-transformers keeps further layers in folders such as `2_Dense`.
const IN_MODULE = /(^|\/)\d+_[^/]*\/[^/]*$/;
const GRAPH = /\.onnx$/i;
const SAMPLES = /(^|\/)samples\.safetensors$/i;
// A graph's external data may end in `.bin` too.
const RIVALS_OF_GRAPH = /(\.(safetensors|bpk|pt|pth|ckpt|gguf)|pytorch_model[^/]*\.bin)(\.index\.json)?$/i;

const isRivalOfGraph = (path) => RIVALS_OF_GRAPH.test(path) && !SAMPLES.test(path);
export const hasGraph = (files) => files.some(({ path }) => GRAPH.test(path));
export const hasOnlyGraph = (files) => hasGraph(files) && !files.some(({ path }) => isRivalOfGraph(path));

/** Every file under the entries of a drop, with its path. */
export async function filesUnder(entries) {
  const files = [];
  for (const entry of entries) {
    if (entry.isFile) {
      files.push({ path: entry.fullPath.slice(1), file: await new Promise((...ends) => entry.file(...ends)) });
    } else if (!LITTER.test(`${entry.name}/`)) {
      const reader = entry.createReader();
      for (let batch; (batch = await new Promise((...ends) => reader.readEntries(...ends))).length; ) {
        files.push(...(await filesUnder(batch)));
      }
    }
  }
  return files;
}

async function persistently(request) {
  for (let tries = 1; ; tries++) {
    try {
      return await request();
    } catch (error) {
      if (tries === TRIES || ![408, 502, 503, 504].includes(error.status)) throw error;
      await new Promise((resume) => setTimeout(resume, 500 * 2 ** tries));
    }
  }
}

async function headerOf(file) {
  const start = new DataView(await file.slice(0, 8).arrayBuffer());
  const length = start.byteLength === 8 ? Number(start.getBigUint64(0, true)) : 0;
  return file.slice(0, Math.max(512, length <= MAX_HEADER_BYTES ? 8 + length : 0));
}

/** A model or an adapter that the server fetches by itself. */
export class Source {
  constructor(address) {
    this.address = address;
  }

  plan(options) {
    return call("POST", "plans", { ...options, source: this.address });
  }

  /** Resolves to the field of a request that names it, given the names for an upload and for a source. */
  async field(_, source) {
    return { [source]: this.address };
  }
}

export class Model {
  #checkpoint = null;
  #open = null;
  #sent = new Set();

  /** With `prefersGraph`, an ONNX file among the files is the model, whatever other weights they have. */
  constructor(files, onProgress, prefersGraph) {
    const isMain = (path) => !IN_MODULE.test(path) && !USED_BESIDE.test(path);
    this.chosen = files;
    this.isGraph = hasOnlyGraph(files) || Boolean(prefersGraph && hasGraph(files));
    this.hasHeaders = !this.isGraph && files.some(({ path }) => SAFETENSORS.test(path) && isMain(path));
    const isCopy = (path) => (this.isGraph ? isRivalOfGraph(path) : this.hasHeaders && OTHER_WEIGHTS.test(path) && isMain(path));
    this.files = files.filter(({ path }) => !LITTER.test(path) && !isCopy(path));
    this.leftOut = files.filter(({ path }) => isCopy(path)).map(({ path }) => path);
    this.bytes = this.files.reduce((sum, { file }) => sum + file.size, 0);
    this.name = (files.find(({ path }) => (this.isGraph ? GRAPH : SAFETENSORS).test(path)) ?? files[0]).path.split("/")[0].slice(0, 256);
    this.onProgress = onProgress;
  }

  /** Other kinds of file cannot be read from their start alone, so they are uploaded first. */
  async plan(options) {
    if (!this.hasHeaders) return call("POST", "plans", { ...options, checkpoint_id: await this.upload() });
    const [form, lengths] = [new FormData(), {}];
    for (const { path, file } of this.files) {
      const isWeights = SAFETENSORS.test(path) || (OTHER_WEIGHTS.test(path) && !USED_BESIDE.test(path));
      form.append("file", isWeights ? await headerOf(file) : file, path);
      if (isWeights) lengths[path] = file.size;
    }
    for (const entry of Object.entries({ ...options, lengths: JSON.stringify(lengths) })) form.append(...entry);
    return call("POST", "plans", form);
  }

  async field(upload) {
    return { [upload]: await this.upload() };
  }

  /** Resolves to the checkpoint's id. After a failure, it goes on from where it was. */
  upload() {
    return (this.#checkpoint ??= this.#send().catch((error) => {
      this.#checkpoint = null;
      throw error;
    }).finally(() => this.onProgress(null)));
  }

  async #send() {
    this.onProgress(0);
    const id = (this.#open ??= (await call("POST", "checkpoints", { name: this.name })).id);
    const parts = this.files.flatMap(({ path, file }) => {
      const step = Math.max(PART_BYTES, Math.ceil(file.size / MAX_PARTS));
      return Array.from({ length: Math.ceil(file.size / step) || 1 }, (_, index) => ({
        url: `checkpoints/${id}/files/${encodeURIComponent(path)}?part=${index + 1}`,
        bytes: file.slice(index * step, (index + 1) * step),
      }));
    }).values();
    let done = 0;
    const sendSome = async () => {
      for (const { url, bytes } of parts) {
        if (!this.#sent.has(url)) await persistently(() => call("PUT", url, bytes));
        this.#sent.add(url);
        this.onProgress((done += bytes.size) / (this.bytes || 1));
      }
    };
    await Promise.all(Array.from({ length: PARALLEL_PARTS }, sendSome));
    await persistently(() => call("POST", `checkpoints/${id}/complete`));
    return id;
  }
}
