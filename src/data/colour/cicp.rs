//! Colour spaces that a file names by the numbers of ITU-T H.273, HDR ones among them.

use moxcms::{CicpProfile, ColorProfile, MatrixCoefficients, TransferCharacteristics};

use super::{dot, level, srgb_light, srgb_signal};

const GAMMA_22: u16 = 4;
const GAMMA_28: u16 = 5;
const LINEAR: u16 = 8;
const PQ: u16 = 16;
const HLG: u16 = 18;

/// The brightness of white paper in an HDR picture, by ITU-R BT.2408.
const WHITE_NITS: f32 = 203.0;
/// In an HDR picture, all the light above this share of white's is pressed into what is left.
const KNEE: f32 = 0.6;
/// The steps in a table of a curve.
const STEPS: usize = 16383;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cicp {
    pub primaries: u16,
    pub transfer: u16,
}

impl Cicp {
    pub const SRGB: Self = Self { primaries: 1, transfer: 13 };

    pub fn is_hdr(self) -> bool {
        matches!(self.transfer, PQ | HLG)
    }

    /// As browsers do, this takes the curves of ordinary video for sRGB's.
    fn light(self, signal: f32) -> f32 {
        match self.transfer {
            GAMMA_22 => signal.powf(2.2),
            GAMMA_28 => signal.powf(2.8),
            LINEAR => signal,
            PQ => {
                let root = signal.powf(1.0 / 78.84375);
                let ratio = (root - 0.835_937_5).max(0.0) / (18.851_563 - 18.6875 * root);
                ratio.powf(1.0 / 0.159_301_76) * 10_000.0 / WHITE_NITS
            }
            HLG if signal <= 0.5 => signal * signal / 3.0,
            HLG => (((signal - 0.559_910_7) / 0.178_832_77).exp() + 0.284_668_92) / 12.0,
            _ => srgb_light(signal),
        }
    }

    /// A profile with its primaries, unless they are sRGB's or unknown.
    fn gamut(self) -> Option<ColorProfile> {
        let number = u8::try_from(self.primaries).ok();
        let known = number.filter(|number| matches!(number, 4..=7 | 9 | 11 | 12 | 22))?;
        Some(ColorProfile::new_from_cicp(CicpProfile {
            color_primaries: known.try_into().ok()?,
            transfer_characteristics: TransferCharacteristics::Srgb,
            matrix_coefficients: MatrixCoefficients::Identity,
            full_range: true,
        }))
    }
}

/// Turns the red, green and blue of one colour space into sRGB.
pub struct Converter {
    space: Cicp,
    /// From its linear light to sRGB's.
    matrix: [[f32; 3]; 3],
    /// The light of each signal, and the level of each light. They are empty for sRGB itself.
    lights: Vec<f32>,
    levels: Vec<u8>,
}

impl Converter {
    pub fn new(space: Cicp) -> Self {
        let gamut = space.gamut();
        if gamut.is_none() && !matches!(space.transfer, GAMMA_22 | GAMMA_28 | LINEAR | PQ | HLG) {
            return Self { space, matrix: Default::default(), lights: vec![], levels: vec![] };
        }
        let gamut = gamut.unwrap_or_else(ColorProfile::new_srgb);
        Self { space, ..Self::from_curve(|signal| space.light(signal), &gamut) }
    }

    /// For a space that has the primaries of `gamut`, and in which a signal gives this `light`.
    pub fn from_curve(light: impl Fn(f32) -> f32, gamut: &ColorProfile) -> Self {
        let steps = (0..=STEPS).map(|step| step as f32 / STEPS as f32);
        Self {
            space: Cicp::SRGB,
            matrix: gamut.transform_matrix(&ColorProfile::new_srgb()).to_f32().v,
            lights: steps.clone().map(light).collect(),
            levels: steps.map(|light| level(srgb_signal(light))).collect(),
        }
    }

    /// The signals are from 0 to 1.
    pub fn to_srgb(&self, signals: [f32; 3]) -> [u8; 3] {
        if self.lights.is_empty() {
            return signals.map(level);
        }
        let step = |value: f32| ((value * STEPS as f32 + 0.5) as usize).min(STEPS);
        let mut light = signals.map(|signal| self.lights[step(signal)]);
        if self.space.transfer == HLG {
            // It is the scene's light, which a screen of 1000 nits shows with a gamma of 1.2.
            let gain = dot([0.2627, 0.678, 0.0593], light).powf(0.2) * 1000.0 / WHITE_NITS;
            light = light.map(|value| value * gain);
        }
        light = self.matrix.map(|row| dot(row, light));
        let peak = light[0].max(light[1]).max(light[2]);
        if self.space.is_hdr() && peak > KNEE {
            let (excess, room) = (peak - KNEE, 1.0 - KNEE);
            let pressed = KNEE + room * excess / (room + excess);
            light = light.map(|value| value * pressed / peak);
        }
        light.map(|value| self.levels[step(value)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn converted(primaries: u16, transfer: u16, signals: [f32; 3]) -> [u8; 3] {
        Converter::new(Cicp { primaries, transfer }).to_srgb(signals)
    }

    #[test]
    fn wide_primaries_are_narrowed_and_unknown_ones_are_srgb() {
        let red = [234.0, 51.0, 35.0].map(|level| level / 255.0);
        let [red_level, green, blue] = converted(12, 13, red);
        assert!(red_level == 255 && green <= 2 && blue <= 2);
        assert_eq!(converted(2, 2, red), [234, 51, 35]);
        assert_eq!(converted(1, LINEAR, [0.18; 3]), [118; 3]);
    }

    /// BT.2408 puts a grey card at 38% of either signal, and white at 58% of PQ and 75% of HLG.
    #[test]
    fn both_kinds_of_hdr_give_the_same_grey_and_white_and_keep_their_highlights() {
        for (transfer, white) in [(PQ, 0.58), (HLG, 0.75)] {
            let [grey, white, bright, brightest] = [0.38, white, white + 0.1, 1.0]
                .map(|signal| converted(9, transfer, [signal; 3])[1]);
            assert!((97..=101).contains(&grey) && (229..=233).contains(&white), "{grey} {white}");
            assert!(white < bright && bright < brightest);
        }
    }
}
