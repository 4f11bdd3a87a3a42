// What the server sends and takes. docs/routes.md lists the routes.

export type Problem = { message: string; remedy: string };

/** Flags of `lorakiln train` and keys of its config, under their own names. */
export type Form = Record<string, Value>;

export type Value = string | string[] | boolean;

/** A flag, or a key that no flag stands for. */
export type Field = {
  name: string;
  key: string | null;
  is_flag: boolean;
  group: string;
  help: string;
  default: string;
  kind: "switch" | "choice" | "integer" | "number" | "text" | "path" | "array" | "tables" | "entries";
  is_list: boolean;
  choices: string[];
};

/** Its other keys are flags. */
export type Preset = { name: string; purpose: string } & Record<string, Value | number>;

export type Setup = {
  folders: string[];
  separator: string;
  form: Form;
  fields: Field[];
  presets: Preset[];
  /** By extension, in bytes. */
  upload_limits: Record<string, number | undefined>;
};

export type Filled = { form: Form; notices: string[] };

export type Device = { card: number; kind: string; device: string; name: string; problem: string | null };

export type Entry = {
  name: string;
  path: string;
  kind: "folder" | "diffusers" | "weights" | "picture" | "config" | "other";
};

export type Contents = {
  path: string | null;
  parent: string | null;
  pictures: number;
  pictures_below: number;
  has_more_below: boolean;
  entries: Entry[];
};

/** What became of an uploaded file. */
export type Arrival = { name: string; stored: string | null; is_new: boolean; cause: string | null };

export type Progress = { name: string; done: number; total: number; unit: "items" | "bytes" };

export type Finding =
  { kind: "near_duplicate"; of: string } | { kind: "stranger" } | { kind: "blurred"; width: number };

export type Task = {
  number: number;
  kind: "caption" | "vet" | "download" | "measure" | "grid" | "export";
  subject: string;
  file: string | null;
  rows: { file?: string; findings?: Finding[]; written?: number; kept?: number }[];
  is_running: boolean;
  progress: Progress | null;
  notices: string[];
  error: (Problem & { kind: string }) | null;
};

export type Stage = {
  name: string;
  weight_bytes: number;
  weights: "device" | "host" | "file";
  activations: "keep" | "recompute" | "offload";
};

export type Forecast = {
  device: string;
  engine: string;
  precision: string;
  vram_bytes: number;
  ram_bytes: number;
  vram_budget_bytes: number | null;
  ram_budget_bytes: number | null;
  steps: number;
  batch: number;
  seconds: number | null;
  description: string[];
  replicas?: Replica[];
  stages?: Stage[];
};

export type Replica = {
  device: string;
  name: string;
  rank: number;
  host: string | null;
  share: number;
  problem: string | null;
  seconds_per_picture: number | null;
  vram_bytes: number;
  vram_budget_bytes: number | null;
  ram_bytes: number;
};

export type Preview = {
  command: string;
  config: string;
  forecast: Forecast | null;
  error: Problem | null;
  field: string | null;
  name_error: Problem | null;
  notices: string[];
};

/** Width and height. */
export type Size = [number, number];

/** A picture's file, and how it is scaled and cropped. */
export type Crop = {
  file: string;
  path: string;
  size: Size;
  scaled: Size;
  bucket: Size;
  /** Of all that is cut away, the shares that go from the left and from the top. */
  crop: [number, number] | null;
  stamp: string;
};

export type Picture = Crop & {
  caption: string;
  trained_caption: string;
  is_whole: boolean;
  draws_lines: boolean;
  locked: string | null;
  is_random: boolean;
  is_in_zip: boolean;
  repeats: number;
  references: Crop[];
  warnings: string[];
};

export type Survey = {
  resolution: number;
  has_model: boolean;
  pictures: Picture[];
  skipped: { file: string; cause: string }[];
  notices: string[];
  left_out: Crop[];
  stamp: string;
  subject: string;
  separator: string;
};

/** A new caption. It is refused if the file has neither this nor what it `was`. */
export type Edit = {
  picture: string;
  caption: string;
  is_whole: boolean;
  was: string | null;
  was_own?: boolean;
};

export type Written = { file?: string; error?: Problem; status?: number };

export type State = "queued" | "running" | "stopping" | "stopped" | "failed" | "finished";

export type Summary = {
  id: string;
  name: string;
  state: State;
  step: number;
  steps: number | null;
  time: number;
  folder: string;
  /** In the queue, from 1. Only the list has it. */
  place?: number | null;
};

export type Point = { step: number; mean: number; smooth: number; least: number; most: number };

export type Column = {
  step: number;
  save: string | null;
  is_folder: boolean;
  score: { likeness: number; copying: number; copying_limit: number } | null;
  /** For each prompt, the picture's name and the attempt that drew it. */
  samples: ([string, number] | null)[];
};

export type Trial = {
  number: number;
  prompt: string;
  save: string | null;
  strength: number | null;
  seed: number | null;
  references: string[];
  step: number;
  /** The name that its save has now, if it is still there. */
  download: string | null;
  drawing: boolean;
  notices: string[];
  error: Problem | null;
};

export type Run = Summary & {
  /** It differs between runs that have had one name, and so one id. */
  identity: string;
  error: Problem | null;
  out: string | null;
  config: string | null;
  full: boolean;
  plan: Forecast | null;
  task: Progress | null;
  ram_bytes: number | null;
  peak_vram_bytes: number | null;
  seconds_per_step: number | null;
  seconds_left: number | null;
  seconds_spent: number;
  curve: Point[];
  held_out: { step: number; loss: number }[];
  notes: { step: number; text: string; is_failure: boolean }[];
  earlier_notes: number;
  origin: string;
  prompts: string[];
  /** Those of the first sample prompt that has any. */
  references: string[];
  columns: Column[];
  result: { save: string; step: number; is_folder: boolean; is_gone: boolean } | null;
  recommended: { step: number; save: string; reason: string } | null;
  trials: Trial[];
  has_report: boolean;
};
