"""Scripts that are unusual and correct. The verdicts are model-labelled."""

import copy

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F
from paddle.optimizer import lr

from benchmarks.training_rules.script import WIDTH, Net, Rows, digits

HEALTHY = {}


def healthy(case):
    case.code, case.words = None, ()
    HEALTHY[case.__name__] = case
    return case


@healthy
def plain_loop(s):
    s.epochs = 8


@healthy
def fit_with_accuracy(s):
    s.epochs, s.uses_fit, s.metric = 8, True, paddle.metric.Accuracy((1, 5))


@healthy
def head_alone_with_the_network_in_eval_mode(s):
    s.optimizers, s.on_epoch = [s.adam(s.net.head)], lambda s: s.net.eval()


@healthy
def body_under_no_grad_though_the_optimizer_holds_it(s):
    s.net.flow = lambda net, x: net.head(net.neck(paddle.no_grad()(net.body.forward)(x)))


@healthy
def adapter_before_layers_that_are_left_out(s):
    s.net.adapter = nn.Linear(14, 14)
    s.net.flow = lambda net, x: net.usual(x + net.adapter(x))
    s.optimizers = [s.adam(s.net.adapter, s.net.head)]


@healthy
def pooler_is_unused_and_its_output_is_kept(s):
    def flow(net, x):
        features = net.features(x)
        net.__dict__["pooled"] = net.pooler(features).detach()
        return net.head(features + net.table(paddle.zeros([len(x)], "int64")))

    s.net.pooler, s.net.table, s.net.flow = nn.Linear(WIDTH, 4), nn.Embedding(1, WIDTH), flow


@healthy
def second_head_joins_the_loss_later(s):
    def step(s, x, y):
        features = s.net.features(x)
        extra = F.cross_entropy(s.net.other(features), y % 2)
        extra.item()
        loss = F.cross_entropy(s.net.head(features), y) + (extra if s.epoch else 0)
        loss.backward()
        s.update(s)
        return loss

    s.net.other, s.step = nn.Linear(WIDTH, 2), step


@healthy
def teacher_follows_by_a_moving_average(s):
    def step(s, x, y):
        target = s.net.teacher(x).detach()
        features = s.net.body(x + 0.01)
        loss = F.cross_entropy(s.net.head(features), y) + 0.1 * F.mse_loss(features, target)
        loss.backward()
        s.update(s)
        for old, new in zip(s.net.teacher.parameters(), s.net.body.parameters(), strict=True):
            old.set_value(0.9 * old.detach() + 0.1 * new.detach())
        return loss

    s.net.teacher, s.step = copy.deepcopy(s.net.body), step
    s.net.flow = lambda net, x: net.head(net.body(x))


@healthy
def teacher_is_hidden_in_a_list(s):
    s.net.hidden = [Net(s.body)]
    s.net.hidden[0].eval()
    s.net.flow = lambda net, x: net.usual(x) + 0.1 * net.hidden[0](x)


@healthy
def head_is_built_on_the_first_call(s):
    def flow(net, x):
        if "late" not in dict(net.named_children()):
            net.late = nn.LayerNorm(WIDTH)
            s.optimizers.append(s.adam(net.late))
        return net.head(net.late(net.features(x)))

    s.net.flow, s.options = flow, {"check": False}


@healthy
def fixed_blur_is_made_in_forward(s):
    def flow(net, x):
        blur = nn.Conv1D(14, 14, 3, padding=1, groups=14, bias_attr=False)
        blur.weight.set_value(np.full((14, 1, 3), 1 / 3, "float32"))
        return net.usual(blur(x))

    s.net.flow = flow


@healthy
def straight_through_rounding(s):
    def flow(net, x):
        features = net.features(x)
        return net.head(features + (paddle.round(4 * features) / 4 - features).detach())

    s.net.flow = flow


@healthy
def body_is_recomputed(s):
    def flow(net, x):
        x = x.detach()
        x.stop_gradient = not net.training
        recompute = paddle.distributed.fleet.utils.recompute
        features = recompute(net.body, x, preserve_rng_state=False) if net.training else net.body(x)
        return net.head(net.neck(features))

    s.net.flow = flow


@healthy
def probabilities_with_use_softmax_off(s):
    s.net.flow = lambda net, x: F.softmax(net.usual(x))
    s.loss, s.uses_fit = nn.CrossEntropyLoss(use_softmax=False), True


@healthy
def log_softmax_before_cross_entropy(s):
    s.net.flow = lambda net, x: F.log_softmax(net.usual(x))


@healthy
def listwise_ranking_over_the_batch(s):
    s.net.head = nn.Linear(WIDTH, 1)
    s.loss = lambda z, y: -(F.log_softmax(z, 0) * F.softmax(y.astype("float32"), 0)).sum()


@healthy
def attention_over_one_key(s):
    s.net.attend = nn.MultiHeadAttention(WIDTH, 2)
    s.net.flow = lambda net, x: net.head(net.attend(net.features(x)[:, None])[:, 0])


@healthy
def attention_over_the_samples_of_a_batch(s):
    def flow(net, x):
        features = net.features(x)
        return net.head(features + net.attend(features[None])[0])

    s.net.attend, s.net.flow = nn.MultiHeadAttention(WIDTH, 2), flow


@healthy
def features_are_centred_on_the_batch(s):
    s.net.flow = lambda net, x: net.head((features := net.features(x)) - features.mean(0))


@healthy
def contrastive_scores_with_labels_of_zero(s):
    def flow(net, x):
        one, other = (F.normalize(net.features(view)) for view in (x, 0.9 * x))
        pairs = [(one * other).sum(1, keepdim=True), (one * other.roll(1, 0)).sum(1, keepdim=True)]
        return paddle.concat(pairs, 1) / 0.2

    s.net.flow, s.train.y = flow, 0 * s.train.y
    s.loss = lambda z, y: F.cross_entropy(z, paddle.zeros([len(z)], "int64"))


@healthy
def accumulation_over_more_than_an_epoch(s):
    update = s.update
    s.update, s.epochs = lambda s: s.number % 30 == 29 and update(s), 4


@healthy
def gradients_are_cleared_by_hand(s):
    s.update = lambda s: (s.optimizer.step(), [p.clear_gradient() for p in s.net.parameters()])


@healthy
def gradients_are_cleared_just_before_backward(s):
    def step(s, x, y):
        loss = s.loss(s.net(x), y)
        s.optimizer.clear_grad()
        loss.backward()
        s.optimizer.step()
        return loss

    s.step = step


@healthy
def gradients_are_saved_cleared_and_put_back(s):
    def update(s):
        saved = [(p, p.grad.clone()) for p in s.net.parameters() if p.grad is not None]
        s.optimizer.clear_grad()
        for parameter, gradient in saved:
            paddle.assign(0.5 * gradient, parameter.grad)
        s.optimizer.step()
        s.optimizer.clear_grad()

    s.update = update


@healthy
def adversarial_examples_are_made_in_eval_mode(s):
    def step(s, x, y):
        x = x.clone()
        x.stop_gradient = False
        s.net.thin.eval()
        s.loss(s.net(x), y).backward()
        s.optimizer.clear_grad()
        s.net.train()
        return usual(s, (x + 0.02 * x.grad.sign()).detach(), y)

    usual, s.step = s.step, step


@healthy
def generator_is_trained_on_every_fifth_step(s):
    def judge(x, real):
        scores = s.net(x)[:, :1]
        return F.binary_cross_entropy_with_logits(scores, paddle.full_like(scores, real))

    def step(s, x, y):
        made = F.sigmoid(s.net.maker(paddle.randn([len(x), 8]))).reshape(x.shape)
        critic, maker = s.optimizers
        critic.clear_grad()
        (loss := judge(x, 1) + judge(made.detach(), 0)).backward()
        critic.step()
        if s.number % 5 == 4:
            maker.clear_grad()
            judge(made, 1).backward()
            maker.step()
        return loss

    s.net.maker, s.step, s.epochs = nn.Linear(8, 196), step, 8
    s.optimizers = [s.adam(s.net.body, s.net.neck, s.net.head), s.adam(s.net.maker)]


@healthy
def second_optimizer_begins_in_the_third_epoch(s):
    def update(s):
        for optimizer in s.optimizers[: 1 + (s.epoch > 1)]:
            optimizer.step()
        s.net.clear_gradients()

    s.optimizers = [s.adam(s.net.head), s.adam(s.net.body, s.net.neck)]
    s.update, s.epochs = update, 3


@healthy
def dropout_is_switched_on_for_evaluation(s):
    s.on_evaluation = lambda s: (s.net.eval(), s.net.thin.train())


@healthy
def batch_norm_uses_its_global_statistics(s):
    s.net.neck = nn.Sequential(s.net.neck, nn.BatchNorm1D(WIDTH, use_global_stats=True))


@healthy
def warm_up_from_zero_by_epochs(s):
    s.rate, s.epochs = lr.LinearWarmup(0.01, 2, 0.0, 0.01), 4
    s.on_evaluation = lambda s: (s.net.eval(), s.rate.step())


@healthy
def rate_decays_to_zero_with_the_last_step(s):
    s.rate, s.epochs, s.uses_fit = lr.PolynomialDecay(0.01, 80, 0.0), 4, True


@healthy
def checkpoint_has_another_head(s):
    other = Net(s.body)
    other.head = nn.Linear(WIDTH, 1000)
    s.on_start = lambda s: s.net.set_state_dict(other.state_dict())


@healthy
def checkpoint_is_tried_again_without_its_prefix(s):
    state = Net(s.body).state_dict()
    prefixed = {f"model.{name}": value for name, value in state.items()}
    s.on_start = lambda s: (s.net.set_state_dict(prefixed), s.net.set_state_dict(state))


@healthy
def rare_class(s):
    s.train.y, s.held.y = (
        np.int64(np.arange(len(rows)) % 200 == 199) for rows in (s.train, s.held)
    )
    s.loading["shuffle"], s.epochs = False, 8


@healthy
def sampler_picks_two_classes_for_a_batch(s):
    groups = [np.flatnonzero(s.train.y == label)[:16].tolist() for label in range(10)]
    order = [7, 2, 9, 4, 0, 5, 1, 8, 3, 6]
    s.loading = {
        "batch_sampler": [
            groups[a] + groups[b] for a, b in zip(order[::2], order[1::2], strict=True)
        ]
    }
    s.epochs = 4


@healthy
def part_of_the_training_set_is_evaluated(s):
    s.held, s.loading["drop_last"], s.loading["batch_size"] = (
        paddle.io.Subset(s.train, range(200)),
        True,
        48,
    )


@healthy
def flipped_training_set_is_evaluated_unflipped(s):
    class Flipped(Rows):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x[:, ::-1].copy() if np.random.rand() < 0.5 else x, y

    s.held, s.train = s.train, Flipped(s.train.x, s.train.y)
    s.loading["num_workers"], s.epochs = 2, 3


@healthy
def few_possible_samples_are_in_both_splits(s):
    x, y = digits()
    for rows in (s.train, s.held):
        picks = np.random.randint(0, 600, len(rows))
        rows.x, rows.y = x[picks], y[picks]


@healthy
def cache_is_missing_at_first(s):
    class Cached(Rows):
        def __getitem__(self, index):
            index = len(self) - 1 - index
            try:
                return np.load(f"{s.folder}/{index}.npy"), self.y[index : index + 1]
            except FileNotFoundError:
                return super().__getitem__(index)

    s.train = Cached(s.train.x, s.train.y)


@healthy
def slow_but_steady_learning(s):
    s.rate, s.epochs = 1e-4, 8


@healthy
def regression_on_the_digits_value(s):
    s.net.head, s.epochs, s.uses_fit = nn.Linear(WIDTH, 1), 8, True
    s.train.y, s.held.y = s.train.y.astype("float32"), s.held.y.astype("float32")
    s.loss = nn.MSELoss()


@healthy
def network_is_compiled(s):
    s.net.neck = paddle.jit.to_static(s.net.neck, full_graph=True)
