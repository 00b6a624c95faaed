"""`math` takes any spelling of the right answer, and nothing else. The cases are model-labelled."""

# ruff: noqa: E501, RUF001
import time

import pytest

from raykeep.rewards import exact_match, math

# Each line has an answer, completions that are right, and after `!` completions that are wrong.
KINDS = {
    "lists": r"""
        4, 9 ¦ 9, 4 ¦ x = 4 or x = 9 ¦ \{4, 9\} ¦ So $x=\boxed{4}$ and $x=\boxed{9}$. ¦ One is \boxed{9}. The other is \boxed{4}. ¦ The roots are 4 and 9. ! 4 ¦ 4, 9, 1 ¦ 4.9 ¦ (4, 9) ¦ \boxed{4}, no, \boxed{9}
        The roots are $\boxed{-6}$ and $\boxed{11}$. ¦ 11, -6 ! Only $\boxed{11}$ works. ¦ -6
        One is \boxed{-6}. Another is \boxed{11}. ¦ -6, 11 ! \boxed{11}
        $6764$,$10945$ ¦ 10945, 6764 ! 10945 ¦ 6764
        $(1,1), (3,2)$ ¦ (3, 2), (1, 1) ! (1, 1), (2, 3) ¦ 1, 1, 3, 2
        (1, 2) ¦ \left( 1, 2 \right) ¦ (x, y) = (1, 2) ¦ x = 1, y = 2 ! (2, 1) ¦ [1, 2] ¦ (1, 2] ¦ 2, 1
        x = 1, y = 2 ¦ y = 2, x = 1 ¦ (1, 2) ! x = 2, y = 1 ¦ 2, 1 ¦ (2, 1)
        1 \pm \sqrt{2} ¦ 1 - \sqrt2, 1 + \sqrt2 ! 1 + \sqrt{2}
        2, 2, 3 ¦ 3, 2, 2 ! 2, 3 ¦ 2, 3, 3
        1; \frac{8}{9} ¦ 1, 8/9 ! 8/9, 1
        100,200 ¦ 200, 100 ¦ 100200 ! 100
        48 ¦ \boxed{48}, that is \boxed{48} ¦ We get \boxed{3}, so it is \boxed{48} ! \boxed{47} or \boxed{48} ¦ \pm 48 ¦ 47 or 48
    """,
    "sets and relations": r"""
        (-\infty, 0) \cup \{1\} ¦ x < 0 or x = 1 ¦ \{1\} \cup (-\infty,0) ! (-\infty, 0] \cup \{1\} ¦ (-\infty, 0)
        \{x|-2\leq x < 1\} ¦ [-2, 1) ¦ -2 \le x < 1 ¦ 1 > x \ge -2 ! (-2, 1) ¦ -2 < x \le 1
        k \geqslant 2 ¦ 2 \le k ¦ [2, +\infty) ! k > 2 ¦ k \le 2 ¦ 2 ¦ k = 2
        x < 1 or x > 2 ¦ x > 2 or x < 1 ! x < 1 and x > 2
        2x + y + 1 = 0 ¦ y = -2x - 1 ! 0 ¦ 2x + y = 1 ¦ 0 = 0
        f(x) = x + 1 ¦ 1 + x ¦ f(x)=1+x ! f(x) = x - 1
        5 ¦ x = 5 ¦ 2 + 3 = 5 ! 2x = 5 ¦ x > 5 ¦ x \neq 5 ¦ x^2 = 5
        \begin{pmatrix} 1/2 \\ 3 \end{pmatrix} ¦ \begin{bmatrix} 0.5 \\ 3 \end{bmatrix} ! \begin{pmatrix} 3 \\ 1/2 \end{pmatrix}
    """,
    "sizes": r"""
        2.7e12 ¦ 2.7 \times 10^{12} ¦ 27 \cdot 10^{11} ¦ 2.7E+12 ¦ 2,700,000,000,000 ¦ 2.7 trillion ¦ 2.7 \times 10^{12} \text{ J} ! 2.7 ¦ 2.7e11 ¦ 12
        6.6 \times 10^{-34} ¦ 6.6e-34 ¦ 6.60 × 10⁻³⁴ ! 9.1 \times 10^{-31} ¦ 0 ¦ 6.7e-34
        1/2^99 ¦ 2^{-99} ¦ \frac{2}{2^{100}} ! 1/2^98 ¦ 0
        2^{1009} ¦ 2 \cdot 2^{1008} ! 2^{1009} + 1
        \pi ¦ 3.14159 ¦ π ! \pi + e^{-1000} ¦ 3.14 ¦ 3.14158 ¦ 22/7
        \frac{1}{3} ¦ 0.333333 ¦ 0.\overline{3} ¦ ⅓ ¦ 1/3 \approx 0.33 ! 0.33 ¦ 0.333334
        0.0000001 ¦ 1e-7 ! 0.0000002 ¦ 0
        1000000 ¦ 10^6 ¦ 1000000.0 ! 1000000.4 ¦ 1000001
        0.30000000000000004 ¦ 0.3 ! 0.31
        12345678901234567 ¦ 12,345,678,901,234,567 ! 12345678901234568
        9^{9^{9^9}} ¦ 9^{9^{9^{9}}} ! 9^{9^{9^8}}
    """,
    "units": r"""
        23 (marbles) ¦ 23 ¦ 23 marbles ¦ 23 \text{ blue marbles} ! 24 ¦ 23 boxes ¦ 23 million
        8 (square feet) ¦ 8 \text{ ft}^2 ¦ 8 sq ft ¦ 8 ! 8 feet ¦ 8 \text{ ft}^3 ¦ 64
        5 \text{ cm} ¦ 5 ¦ 5cm ¦ 5 centimetres ! 5 cm/s ¦ 5 \text{ m} ¦ 5 m ¦ 5 kg
        10 (g) ¦ 10 ¦ 10 grams ! 10 kg
        5 ¦ 5 m ¦ \$5 ¦ 5 \mathrm{~m/s} ¦ 5 T-shirts ¦ 5个 ! 5x ¦ 5 x ¦ 5m ¦ 5 abc ¦ 5 squared ¦ 5 thirds ¦ 5 million ¦ 5万 ¦ 5! ¦ 5i ¦ 5 tens ¦ twelve or 5 ¦ 5 and a half ¦ 5 pi
        \frac{37}{4} m ¦ 9.25m ! \frac{37}{4}
        49\pi ¦ Answer: 49\pi square units ¦ 49 pi ! 49
        49 ¦ Answer: 49 square units ! Answer: 49\pi square units ¦ Answer: 49\sqrt{2} feet
        17.5% ¦ 17.5\% ¦ 17.5 percent ¦ 0.175 ¦ 17.5 ! 1.75 ¦ 0.175\%
        0.5 ¦ 50\% ! 0.5\%
        90^{\circ} ¦ 90 ¦ 90° ¦ 90 degrees ! 90 radians
        1:58 am ¦ 1:58 ¦ 1:58 AM ! 1:58 pm ¦ 2:116 ¦ 1/58
        2:5 ¦ 2 : 5 ¦ 2/5 ! 5:2
    """,
    "words": r"""
        lemon ¦ Lemon ¦ \text{lemon} ¦ The answer is lemon. ! Answer: melon ¦ \boxed{melon}
        no ¦ No. ! on
        Team 2 ¦ \text{Team } 2 ! Group 2 ¦ Team 3
        0 ¦ -0 ! 0 hours 5 ¦ none of 0 or 1 ¦ \frac{dx}{dt}
    """,
    "formulas": r"""
        R - r ¦ -r + R ! r - R
        \frac{n(n+1)}{2} ¦ (n^2 + n)/2 ¦ \binom{n+1}{2} ! \frac{n(n-1)}{2} ¦ \frac{m(m+1)}{2}
        \lfloor n/2 \rfloor ¦ \lceil (n-1)/2 \rceil ! n/2 ¦ \lceil n/2 \rceil
        |x| ¦ \sqrt{x^2} ! x
        \frac{1}{2} \sin 2t ¦ \sin t \cos t ! \sin t
        \frac{E_1}{3} + \gamma ¦ \gamma + E_{1}/3 ! \frac{E_2}{3} + \gamma ¦ \frac{E_1}{3} + \Gamma
        6 ¦ 2(3) ¦ (2)(3) ¦ 4(1.5) ¦ \frac{8}{2}\frac{3}{2} ¦ \log_2(64) ¦ 36^(1/2) ¦ \sqrt[3]{216} ¦ \sqrt{36} ¦ 3! ! 3(3) ¦ 3[3] ¦ 3{3} ¦ 2 3 ¦ \sum_{k=1}^{3} k
        1\frac{1}{2} ¦ 1 1/2 ¦ 1.5 ¦ 1½ ! 1/2 ¦ 11/2
        \frac{\sqrt{2}}{2} ¦ 1/sqrt(2) ¦ √2/2 ¦ \sin 45^\circ ! \sqrt{2}
        -2 ¦ \sqrt[3]{-8} ¦ 2i^2 ¦ −2 ! 2
    """,
    "bases": r"""
        241_5 ¦ 241_{5} ¦ 241 ! 241_7 ¦ 242_5
        241 ¦ 241_{10} ! 241_7
    """,
    "choices": r"""
        D ¦ \textbf{(D)}\ 45 ¦ (d) ¦ D) 45 ¦ D. 45 ¦ Option D ¦ The correct option is (D). ¦ 故选D ! \textbf{(C)}\ 45 ¦ (D) or (E) ¦ D, E ¦ D) 45 E) 46 ¦ (D) 45 or (E) 46 ¦ 45
        45 ¦ \textbf{(D)}\ 45 ! \textbf{(D)}\ 46 ¦ D
    """,
    "sentences": r"""
        64 ¦ So $\boxed{64}$.\n\n**Answer:** The farm sells 64 crates in 4 weeks. ¦ \boxed{63}\nAnswer: It comes to 64 crates. ¦ 60 + 4 = 64, so there are 64 crates. ¦ The sum of 60 and 4 is 64. ¦ Answer: It sells **64** in 4 weeks. ¦ \boxed{64}\nAnswer: see the box ! Answer: It is not 64. ¦ Answer: more than 64 ¦ Is it 64? ¦ Answer: It could be 63 or 64.
        4 ¦ Answer: 4 weeks ! So $\boxed{64}$.\n\n**Answer:** The farm sells 64 crates in 4 weeks. ¦ Answer: The farm sells 64 crates in 4 weeks.
        Add 40 and 8. The total is 48. ¦ 48 ! 8 ¦ 40
        The least is 1 and the greatest is 7. ¦ The least is 1 and the greatest is 7 ! 7 ¦ The least is 2 and the greatest is 7.
        The width is 1, the height is 7. ¦ the width is 1, the height is 7 ! 7
        56 ¦ 七乘八。\n答案：56 ¦ 答案是56。 ¦ 答：一共有56个苹果。 ¦ ５６ ! 答案：57 ¦ 答案：不是56
    """,
    "digit groups": r"""
        25000 ¦ Answer: 25 000 ¦ 25\,000 ¦ 25,\!000 ¦ 25{,}000 ¦ \$25,000.00 ¦ It costs 25,000 dollars. ! 25 ¦ 25, 000 ¦ 25.000
        (1,100) ¦ (1, 100) ! 1100
    """,
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_answer(kind):
    misjudged = []
    for line in KINDS[kind].strip().splitlines():
        right, wrong = (each.split(" ¦ ") for each in line.strip().split(" ! "))
        for expected, completions in (1, right), (0, wrong):
            for each in completions:
                text = each.replace("\\n", "\n").replace("\neq", "\\neq")
                if math([text], [right[0]]) != [expected]:
                    misjudged.append((right[0], each, expected))
    assert misjudged == []


def test_letter_case_counts_in_a_formula_alone():
    assert exact_match(["r - R", "jean-paul", "b"], ["R - r", "Jean-Paul", "B"]) == [0, 1, 1]


@pytest.mark.parametrize(
    "completion",
    [
        "\\boxed{9^{9^{9^9}}}",
        "\\boxed{(10^{9})!}",
        "\\boxed{\\binom{10^9}{10^8}}",
        "\\boxed{1e999999999}",
        "\\boxed{\\sum_{k=1}^{10^{12}} k^k}",
        "\\boxed{" * 20_000 + "1" + "}" * 20_000,
        "Answer: " * 20_000,
        "the answer is 1, " * 10_000,
        "\\boxed{1}, " * 10_000,
        "1 a " * 50_000,
    ],
    ids=lambda text: text[:20],
)
def test_no_completion_takes_long(completion):
    math(["1/2"], ["0.5"])  # imports the parser
    start = time.process_time()
    assert math([completion], ["7"]) == [0]
    assert time.process_time() - start < 3
