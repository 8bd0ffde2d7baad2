"""The registry of attacks. A new attack is one file, and one line here."""

from rlgc.attacks.apgd import APGD
from rlgc.attacks.base import Attack
from rlgc.attacks.cospgd import CosPGD
from rlgc.attacks.fgsm import FGSM, IFGSM
from rlgc.attacks.interface import Entry as Entry
from rlgc.attacks.learned_noise import LearnedNoise
from rlgc.attacks.mifgsm import MIFGSM
from rlgc.attacks.noise import Noise
from rlgc.attacks.pgd import PGD, PGDHide
from rlgc.attacks.rlgc import RLGC, FloodingRLGC, PaperRLGC
from rlgc.attacks.segpgd import SegPGD
from rlgc.attacks.square import Square
from rlgc.attacks.stripes import Stripes
from rlgc.attacks.surfree import SurFree
from rlgc.attacks.transfer import Transfer

ATTACKS: dict[str, Attack] = {
    attack.name: attack
    for attack in (
        RLGC(),
        FloodingRLGC(),
        PaperRLGC(),
        Noise(),
        Stripes(),
        Square(),
        SurFree(),
        LearnedNoise(),
        Transfer(),
        PGD(),
        PGDHide(),
        APGD(),
        SegPGD(),
        CosPGD(),
        MIFGSM(),
        FGSM(),
        IFGSM(),
        IFGSM("ifgsm-mask", inside_mask=True, flooding_weight=0.15),
    )
}
