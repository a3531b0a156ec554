"""The thresholds by which Blend classifies an edit and its pixels.

They were tuned on synthetic edits with known results, and on image pairs from Qwen-Image-Edit, 2.1 and other editing
models. An AREA is a fraction of the image, and an EXCESS is an error in units of the reconstruction tolerance.
"""

from .filters import LEVEL

# Mode selection: structure
MAX_PART_AREA = 0.5  # of the change, unless the edit has a subject
LARGE_CHANGE_AREA = 0.15
MINOR_CHANGE_AREA, MINOR_CHANGE_EXCESS = 0.03, 5  # below both, a change is incidental to an intended color shift
MIN_CUTOUT_AREA = 0.005  # made transparent
MIN_CUTOUT_UNCHANGED = 0.5  # fraction of the opaque pixels
MIN_SUBJECT_AREA = 0.012  # a logo or a caption is smaller
MIN_SUBJECT_OUTLINE = 0.65  # fraction of an untextured subject's boundary that is an edge in both images
OUTLINE_GRADIENT = 3 * LEVEL
MIN_TEXTURED = 0.1  # fraction of a region that has detail
COPIED_FIDELITY = 0.75  # of a region that the model only copied

# Mode selection: lighting and color
MIN_RELIT_AREA = 0.05  # with its detail preserved
MIN_RELIT_FIDELITY = 0.35  # plus the area of new content
MAX_UNTEXTURED_NEW_AREA = 0.1
MAX_NEW_AREA = 0.5  # above it, a forced light mode takes no new content
NEAR_MATCH_EXCESS = 2.2
MAX_NEAR_MATCH_RATIO = 0.33  # near matches per match
MAX_GRADUAL_BOUNDARY = 0.25  # fraction of the change's boundary
MIN_BOUNDARY_STEP = 6.5 * LEVEL  # a smaller step across that boundary is gradual
RELIT_DETAIL_RATIO = 0.5  # of preserved detail, in the changed area over the unchanged one
DESATURATION_RATIO, DESATURATION_MARGIN = 2.5, 0.5 * LEVEL
INTENDED_CAST_RMS, INTENDED_CAST_PEAK = 10 * LEVEL, 28 * LEVEL
INTENDED_WARMTH_LEVELS, INTENDED_BRIGHTNESS_LEVELS = 5.5, 7.5
MAX_INTENDED_TINT_RATIO = 0.8  # green-magenta shift, over that of warmth or brightness

# Mode selection: sharpness, and scale as the edit's area over the original's
BLURRED_SHARPNESS, REDRAWN_SHARPNESS, CRISPER_SHARPNESS, SHARPENED_SHARPNESS = 0.5, 0.8, 1.25, 1.6
DOWNSCALED, UPSCALED, STRONGLY_UPSCALED = 0.8, 1.25, 2
MAX_REDRAWN_FIDELITY = 0.2
SHAPE_ERROR, MAX_SHAPE_ERROR_AREA, MAX_SHAPE_ERROR = 24 * LEVEL, 0.01, 48 * LEVEL  # between the blurred images

# Alignment
MIN_ALIGNMENT_FIT = 0.003  # area of preserved detail
CANDIDATE_SCORE_RATIO, TIED_SCORE_RATIO = 0.5, 0.98  # of the best score
MIN_CANDIDATE_DISTANCE_PIXELS = 0.5
MIN_DISPLACEMENT_PIXELS, MIN_UPSCALED_DISPLACEMENT_PIXELS = 0.15, 0.02
MIN_DETAIL = 1.5 * LEVEL  # RMS of the band-pass response
MIN_BLUR_FIT_GAIN, MIN_BLUR_VARIANCE = 0.05, 0.1

# Change detection
MIN_PEAK_EXCESS = 3  # that a component must reach, unless it has LARGE_COMPONENT_EXCESS over LARGE_COMPONENT_AREA
LARGE_COMPONENT_EXCESS, LARGE_COMPONENT_AREA = 1.5, 0.03
MAX_HOLE_AREA = 0.01  # a smaller hole in a change matches only by chance
MIN_EDGE_GRADIENT = 0.03  # above it, a pixel's error measures edge displacement, not noise
MIN_SAME_COLOR, MAX_SAME_COLOR = 0.05, 0.5  # between them, noise is measured on the pixels that kept their color
MIN_FRINGE_ERROR, FRINGE_SEED_RATIO = 0.8 * LEVEL, 2.5
MIN_RECOLORED_AREA, MIN_RECOLORED_DETAIL, MAX_RECOLORED_NEW = 0.005, 0.3, 0.25  # the last two, of the component

# Background and alpha matte
MIN_BACKGROUND_AREA = 0.15
MIN_BACKGROUND_BORDER, MIN_COMPONENT_BORDER = 0.25, 0.02  # fractions of the image border
MAX_SUBJECT_EXCESS, MIN_SUBJECT_DETAIL = 0.7, 0.9
STEP_ERROR_RATIO, COARSE_ERROR_RATIO = 0.45, 0.7  # of the local maximum
MIN_COMPONENT_PIXELS, MIN_SUBJECT_DEPTH_PIXELS = 60, 1.5
HALO_TOLERANCE_RATIO, HALO_ERROR_RATIO = 0.7, 0.25  # of the nearby background's error
MIN_SEAM_GRADIENT = 1.5 * LEVEL  # an edge that hides a seam
BACKGROUND_ALPHA, SUBJECT_ALPHA, MIN_SAMPLE_COVERAGE = 0.1, 0.9, 0.99

# Color cast, lighting and grain
MIN_CAST, MAX_CAST = 0.5 * LEVEL, 18 * LEVEL  # RMS. Real models' casts seldom exceed 15 levels.
MAX_CLIPPED_BLOCK, MAX_CLIPPED_TILE = 0.25, 0.2
MIN_GROUP_DISTANCE = 7 * LEVEL  # between the color shifts of two groups of blocks
MIN_MINORITY, MAX_MINORITY_SHIFT_RATIO = 0.04, 0.85  # of the preserved detail, and of the majority's shift
MIN_LIGHT_COVERAGE = 0.3  # fraction of a window
MIN_GRAIN, MAX_GRAIN = 0.4 * LEVEL, 16 * LEVEL

# Masks and sizes
MIN_CONTEXT_AREA, MIN_UNCHANGED_CONTEXT = 0.02, 0.2  # outside the mask, to estimate the transform and cast
OPAQUE_MASK = 0.95
ALPHA_MASK_TOLERANCE = 0.01  # between the original's alpha and the inverted mask
SEAM_TINT_TOLERANCE, MIN_SEAM_AGREEMENT = 5 * LEVEL, 0.3
ASPECT_TOLERANCE = 0.03  # fraction of the longer side
NOTICEABLE_UPSCALE = 1.2  # per side
