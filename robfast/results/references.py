"""The papers that a methods paragraph may cite."""

from typing import NamedTuple

CVPR = "IEEE/CVF Conference on Computer Vision and Pattern Recognition"
ICML = "International Conference on Machine Learning"
ICLR = "International Conference on Learning Representations"


class Reference(NamedTuple):
    authors: str  # as BibTeX has them
    title: str
    venue: str
    year: int
    is_article: bool = False
    letter: str = ""  # that tells two of one year apart

    @property
    def short(self) -> str:
        names = [author.partition(",")[0] for author in self.authors.split(" and ")]
        who = f"{names[0]} et al." if len(names) > 2 else " and ".join(names)
        return f"{who}, {self.year}{self.letter}"

    def __str__(self) -> str:
        return f"{self.short}. {self.title}. {self.venue}."

    def bibtex(self, key: str) -> str:
        kind, place = ("article", "journal") if self.is_article else ("inproceedings", "booktitle")
        fields = {"author": self.authors, "title": f"{{{self.title}}}", place: self.venue}
        lines = [f"  {name} = {{{text}}}," for name, text in (fields | {"year": self.year}).items()]
        return "\n".join([f"@{kind}{{{key},", *lines, "}"])


CROCE_AND_HEIN = "Croce, Francesco and Hein, Matthias"
REFERENCES = {
    "andriushchenko2020square": Reference(
        "Andriushchenko, Maksym and Croce, Francesco and Flammarion, Nicolas and Hein, Matthias",
        "Square Attack: a query-efficient black-box adversarial attack via random search",
        "European Conference on Computer Vision",
        2020,
    ),
    "athalye2018obfuscated": Reference(
        "Athalye, Anish and Carlini, Nicholas and Wagner, David",
        "Obfuscated gradients give a false sense of security: circumventing defenses to "
        "adversarial examples",
        ICML,
        2018,
    ),
    "chen2020rays": Reference(
        "Chen, Jinghui and Gu, Quanquan",
        "RayS: a ray searching method for hard-label adversarial attack",
        "ACM SIGKDD International Conference on Knowledge Discovery and Data Mining",
        2020,
    ),
    "clopper1934use": Reference(
        "Clopper, C. J. and Pearson, E. S.",
        "The use of confidence or fiducial limits illustrated in the case of the binomial",
        "Biometrika",
        1934,
        is_article=True,
    ),
    "croce2020minimally": Reference(
        CROCE_AND_HEIN,
        "Minimally distorted adversarial examples with a fast adaptive boundary attack",
        ICML,
        2020,
        letter="a",
    ),
    "croce2020reliable": Reference(
        CROCE_AND_HEIN,
        "Reliable evaluation of adversarial robustness with an ensemble of diverse "
        "parameter-free attacks",
        ICML,
        2020,
        letter="b",
    ),
    "croce2021mind": Reference(
        CROCE_AND_HEIN,
        "Mind the box: l1-APGD for sparse adversarial attacks on image classifiers",
        ICML,
        2021,
    ),
    "croce2022sparse": Reference(
        "Croce, Francesco and Andriushchenko, Maksym and Singh, Naman D. and Flammarion, Nicolas "
        "and Hein, Matthias",
        "Sparse-RS: a versatile framework for query-efficient sparse black-box adversarial attacks",
        "AAAI Conference on Artificial Intelligence",
        2022,
    ),
    "dong2018boosting": Reference(
        "Dong, Yinpeng and Liao, Fangzhou and Pang, Tianyu and Su, Hang and Zhu, Jun and "
        "Hu, Xiaolin and Li, Jianguo",
        "Boosting adversarial attacks with momentum",
        CVPR,
        2018,
    ),
    "goodfellow2015explaining": Reference(
        "Goodfellow, Ian J. and Shlens, Jonathon and Szegedy, Christian",
        "Explaining and harnessing adversarial examples",
        ICLR,
        2015,
    ),
    "gowal2019alternative": Reference(
        "Gowal, Sven and Uesato, Jonathan and Qin, Chongli and Huang, Po-Sen and Mann, Timothy "
        "and Kohli, Pushmeet",
        "An alternative surrogate loss for PGD-based adversarial testing",
        "arXiv:1910.09338",
        2019,
        is_article=True,
    ),
    "madry2018towards": Reference(
        "Madry, Aleksander and Makelov, Aleksandar and Schmidt, Ludwig and Tsipras, Dimitris and "
        "Vladu, Adrian",
        "Towards deep learning models resistant to adversarial attacks",
        ICLR,
        2018,
    ),
    "pan2025efficient": Reference(
        "Pan, Chao and Wu, Yu and Tang, Ke and Li, Qing and Yao, Xin",
        "Efficient robustness evaluation via constraint relaxation",
        "AAAI Conference on Artificial Intelligence",
        2025,
    ),
    "wilson1927probable": Reference(
        "Wilson, Edwin B.",
        "Probable inference, the law of succession, and statistical inference",
        "Journal of the American Statistical Association",
        1927,
        is_article=True,
    ),
    "xie2019improving": Reference(
        "Xie, Cihang and Zhang, Zhishuai and Zhou, Yuyin and Bai, Song and Wang, Jianyu and "
        "Ren, Zhou and Yuille, Alan",
        "Improving transferability of adversarial examples with input diversity",
        CVPR,
        2019,
    ),
    "yamamura2022diversified": Reference(
        "Yamamura, Keiichiro and Sato, Haruki and Tateiwa, Nariaki and Hata, Nozomi and "
        "Mitsutake, Toru and Oe, Issa and Ishikura, Hiroki and Fujisawa, Katsuki",
        "Diversified adversarial attacks based on conjugate gradient method",
        ICML,
        2022,
    ),
}
