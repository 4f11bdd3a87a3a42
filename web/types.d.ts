// What the server sends and takes. docs/web.md lists the routes.

export type Problem = { message: string; remedy: string };

/** Flags of `lorakiln train`, under their own names. */
export type Form = Record<string, string | string[] | boolean>;

export type Setup = { folders: string[]; separator: string; form: Form };

export type Device = { device: string; name: string; problem: string | null };

export type Entry = { name: string; path: string; kind: "folder" | "diffusers" | "weights" | "picture" };

export type Contents = { path: string | null; parent: string | null; pictures: number; entries: Entry[] };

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
  description: string[];
  stages?: Stage[];
};

export type Preview = {
  command: string;
  config: string;
  forecast: Forecast | null;
  error: Problem | null;
  notices: string[];
};

/** Width and height. */
export type Size = [number, number];

/** A picture's file, and how it is scaled and cropped. */
export type Crop = { file: string; path: string; size: Size; scaled: Size; bucket: Size; stamp: string };

export type Picture = Crop & {
  caption: string;
  trained_caption: string;
  is_whole: boolean;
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
};

export type State = "queued" | "running" | "stopping" | "stopped" | "failed" | "finished";

export type Summary = { id: string; name: string; state: State; step: number; steps: number | null };

export type Point = { step: number; mean: number; least: number; most: number };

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
  drawing: boolean;
  error: Problem | null;
};

export type Run = Summary & {
  error: Problem | null;
  out: string | null;
  config: string | null;
  full: boolean;
  plan: Forecast | null;
  task: { name: string; done: number; total: number; unit: "items" | "bytes" } | null;
  ram_bytes: number | null;
  peak_vram_bytes: number | null;
  seconds_per_step: number | null;
  seconds_left: number | null;
  seconds_spent: number;
  curve: Point[];
  held_out: { step: number; loss: number }[];
  notes: { step: number; text: string }[];
  earlier_notes: number;
  origin: string;
  prompts: string[];
  /** Those of the first sample prompt that has any. */
  references: string[];
  columns: Column[];
  recommended: { step: number; save: string; reason: string } | null;
  trials: Trial[];
  has_report: boolean;
};
