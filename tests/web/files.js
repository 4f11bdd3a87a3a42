// Makes small pictures and zip files, and reads a LoRA's header.

import zlib from "node:zlib";

/** A gzip file ends in the checksum that PNG and zip use too. @param {Buffer} bytes */
function crc32(bytes) {
  const packed = zlib.gzipSync(bytes);
  return packed.readUInt32LE(packed.length - 8);
}

/**
 * Whole numbers, each with its length in bytes.
 * @param {"BE" | "LE"} order
 * @param {[number, number][]} fields
 */
function numbers(order, ...fields) {
  const parts = fields.map(([value, length]) => {
    const part = Buffer.alloc(length);
    part[`writeUInt${order}`](value, 0, length);
    return part;
  });
  return Buffer.concat(parts);
}

/**
 * @param {number} width
 * @param {number} height
 * @param {(x: number, y: number) => number[]} pixel Three bytes of colour, or two of a 16-bit grey.
 */
export function png(width, height, pixel) {
  /** @type {(kind: string, data: Buffer) => Buffer} */
  const chunk = (kind, data) => {
    const body = Buffer.concat([Buffer.from(kind), data]);
    return Buffer.concat([numbers("BE", [data.length, 4]), body, numbers("BE", [crc32(body), 4])]);
  };
  const row = (/** @type {number} */ y) => [
    0,
    ...Array.from({ length: width }, (_, x) => pixel(x, y)).flat(),
  ];
  const rows = Buffer.from(Array.from({ length: height }, (_, y) => row(y)).flat());
  const [depth, colour] = pixel(0, 0).length === 3 ? [8, 2] : [16, 0];
  return Buffer.concat([
    Buffer.from("\x89PNG\r\n\x1a\n", "latin1"),
    chunk("IHDR", numbers("BE", [width, 4], [height, 4], [depth, 1], [colour, 1], [0, 3])),
    chunk("IDAT", zlib.deflateSync(rows)),
    chunk("IEND", Buffer.alloc(0)),
  ]);
}

/** A square of one grey. @param {number} grey */
export function plain(grey) {
  return png(64, 64, () => [grey, grey, grey]);
}

/** @param {Record<string, Buffer | string>} files */
export function zip(files) {
  let stored = Buffer.alloc(0);
  let directory = Buffer.alloc(0);
  for (const [path, contents] of Object.entries(files)) {
    const [name, data] = [Buffer.from(path), Buffer.from(contents)];
    const facts = numbers(
      "LE",
      [10, 2],
      [0, 6],
      [33, 2],
      [crc32(data), 4],
      [data.length, 4],
      [data.length, 4],
      [name.length, 4],
    );
    const place = numbers("LE", [0, 4], [0, 6], [stored.length, 4]);
    directory = Buffer.concat([directory, Buffer.from("PK\x01\x02\x0a\0"), facts, place, name]);
    stored = Buffer.concat([stored, Buffer.from("PK\x03\x04"), facts, name, data]);
  }
  const count = Object.keys(files).length;
  const end = numbers(
    "LE",
    [0, 4],
    [count, 2],
    [count, 2],
    [directory.length, 4],
    [stored.length, 4],
    [0, 2],
  );
  return Buffer.concat([stored, directory, Buffer.from("PK\x05\x06"), end]);
}

/**
 * The header of a safetensors file.
 * @param {Buffer} bytes
 */
export function header(bytes) {
  return JSON.parse(bytes.subarray(8, 8 + bytes.readUInt32LE()).toString());
}
