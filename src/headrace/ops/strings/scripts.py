"""The writing system of a code point, from RE2's tables.

They are those of Unicode 15, so a later character counts as unassigned.
"""

from __future__ import annotations

import functools

import numpy as np

from headrace.dtypes import INT32, Array
from headrace.ops.host_arrays import map_elements
from headrace.ops.registry import host_kernel
from headrace.ops.strings.regex import compile_pattern

# In the order of ICU's UScriptCode, from 0. A dash stands for a code that no character has.
_SCRIPTS = """
    Common Inherited Arabic Armenian Bengali Bopomofo Cherokee Coptic Cyrillic Deseret Devanagari
    Ethiopic Georgian Gothic Greek Gujarati Gurmukhi Han Hangul Hebrew Hiragana Kannada Katakana
    Khmer Lao Latin Malayalam Mongolian Myanmar Ogham Old_Italic Oriya Runic Sinhala Syriac Tamil
    Telugu Thaana Thai Tibetan Canadian_Aboriginal Yi Tagalog Hanunoo Buhid Tagbanwa Braille Cypriot
    Limbu Linear_B Osmanya Shavian Tai_Le Ugaritic - Buginese Glagolitic Kharoshthi Syloti_Nagri
    New_Tai_Lue Tifinagh Old_Persian Balinese Batak - Brahmi Cham - - - - Egyptian_Hieroglyphs - - -
    Pahawh_Hmong Old_Hungarian - Javanese Kayah_Li - - Lepcha Linear_A Mandaic -
    Meroitic_Hieroglyphs Nko Old_Turkic Old_Permic Phags_Pa Phoenician Miao - - - - - - Vai -
    Cuneiform - - Carian - Tai_Tham Lycian Lydian Ol_Chiki Rejang Saurashtra SignWriting Sundanese -
    Meetei_Mayek Imperial_Aramaic Avestan Chakma - Kaithi Manichaean Inscriptional_Pahlavi
    Psalter_Pahlavi - Inscriptional_Parthian Samaritan Tai_Viet - - Bamum Lisu - Old_South_Arabian
    Bassa_Vah Duployan Elbasan Grantha - - Mende_Kikakui Meroitic_Cursive Old_North_Arabian
    Nabataean Palmyrene Khudawadi Warang_Citi - - Mro Nushu Sharada Sora_Sompeng Takri Tangut -
    Anatolian_Hieroglyphs Khojki Tirhuta Caucasian_Albanian Mahajani Ahom Hatran Modi Multani
    Pau_Cin_Hau Siddham Adlam Bhaiksuki Marchen Newa Osage - - - Masaram_Gondi Soyombo
    Zanabazar_Square Dogra Gunjala_Gondi Makasar Medefaidrin Hanifi_Rohingya Sogdian Old_Sogdian
    Elymaic Nyiakeng_Puachue_Hmong Nandinagari Wancho Chorasmian Dives_Akuru Khitan_Small_Script
    Yezidi Cypro_Minoan Old_Uyghur Tangsa Toto Vithkuqi Kawi Nag_Mundari
"""
_INVALID, _UNASSIGNED = -1, 103
_CODES = {name: code for code, name in enumerate(_SCRIPTS.split()) if name != "-"}
_GROUP_FOR_EACH_SCRIPT = "|".join(rf"(\p{{{name}}})" for name in _CODES).encode()


@functools.lru_cache(maxsize=1 << 16)
def _script_of(code_point: int) -> int:
    if not 0 <= code_point <= 0x10FFFF:
        return _INVALID
    character = chr(code_point).encode(errors="ignore")
    match = compile_pattern(_GROUP_FOR_EACH_SCRIPT).fullmatch(character)
    return list(_CODES.values())[match.lastindex - 1] if match else _UNASSIGNED


@host_kernel("UnicodeScript")
def unicode_script(code_points: Array) -> Array:
    distinct, positions = np.unique(code_points.ravel(), return_inverse=True)
    scripts: Array = map_elements(_script_of, distinct, INT32)[positions]
    return scripts.reshape(code_points.shape)
