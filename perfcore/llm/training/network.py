"""The embedding, a layer and the loss, operator by operator as transformers runs them."""

from collections.abc import Sequence
from dataclasses import replace

from perfcore.llm.blocks import Experts, GroupedAttention, LatentAttention, Matrix, Mlp
from perfcore.llm.model import Layer, Model
from perfcore.llm.training.mixers import Mixers
from perfcore.llm.training.tape import FP32, Tensor

_MLP = "MLP activation"


class Network(Mixers):
    def _activate(self, x: Tensor) -> Tensor:
        """The GeLUs are written out in Python, and every product in them saves its factors."""
        self.operator = _MLP
        if self.style.activation not in ("gelu_new", "gelu_fast"):
            return self.unary(x)
        half = self.scale(x)
        if self.style.activation == "gelu_new":
            inner = self.scale(self.add(x, self.scale(self.power(x))))
        else:
            inner = self.multiply(self.scale(x), self.shift(self.multiply(self.scale(x), x)))
        return self.multiply(half, self.shift(self.unary(inner, saves_output=True)))

    def _gate(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.style.activation != "clamped_swiglu":
            return self.multiply(self._activate(gate), up)
        gate, up = self.unary(gate), self.unary(up)
        swish = self.multiply(gate, self.unary(self.scale(gate), saves_output=True))
        return self.multiply(self.shift(up), swish)

    def _mlp(self, x: Tensor, matrices: Sequence[Matrix], gated: bool, fused: bool) -> Tensor:
        up, down = matrices
        self.operator = _MLP
        if not gated:
            return self.linear(self._activate(self.linear(x, up)), down)
        if fused:
            both = self.linear(x, up)
            halves = self.split(both, [both.elements // 2] * 2)
        else:
            halves = [self.linear(x, replace(up, outputs=up.outputs // 2)) for _ in range(2)]
        return self.linear(self._gate(*halves), down)

    def _dense(self, x: Tensor, block: Mlp) -> Tensor:
        return self._mlp(x, block.matrices, block.gated, self.style.fused_gate)

    def _experts(self, x: Tensor, block: Experts) -> Tensor:
        """Each token is copied out to its experts, which run as one grouped product."""
        router, up, down = block.matrices[:3]
        self.operator = "expert routing"
        scores = self.linear(x, router)
        shares = self.softmax(self.cast(scores, FP32), block.count)
        shares = self.reduce(shares, self.seq * block.per_token)
        shares = shares if self.style.fp32_routing else self.cast(shares, scores.size)
        around = [matrix for matrix in block.extra if matrix.outputs > 1]  # a narrower stream
        narrow = self.linear(x, around[0]) if around else x
        y = self._mlp(
            self.copy(narrow, times=block.per_token), (up, down), block.expert.gated, True
        )
        self.operator = "expert routing"
        y = self.fused([y], y.like(), [y])  # back into the tokens' order
        y = self.cast(self.reduce(self.multiply(y, shares), narrow.elements), x.size)
        if around:
            y = self.linear(y, around[1])
        if block.shared and block.shared.hidden:
            shared = self._dense(x, block.shared)
            for gate in (matrix for matrix in block.extra if matrix.outputs == 1):
                shared = self.multiply(shared, self.unary(self.linear(x, gate), saves_output=True))
            y = self.add(y, shared)
        return y

    def _rejoin(self, x: Tensor, branch: Tensor, layer: Layer, width: int) -> Tensor:
        if layer.norms == 4:
            branch = self.norm(branch, width)
        self.operator = "norms and residuals"
        return self.add(x, self.dropout(branch, self.style.residual_dropout))

    def layer(self, x: Tensor, layer: Layer, width: int) -> Tensor:
        y, normed = x, self.norm(x, width)
        if mixer := layer.mixer:
            if isinstance(mixer, GroupedAttention):
                mixed = self.grouped_attention(normed, mixer)
            elif isinstance(mixer, LatentAttention):
                mixed = self.latent_attention(normed, mixer)
            else:
                mixed = self.recurrence(normed, mixer)
            y = self._rejoin(x, mixed, layer, width)
        if mlp := layer.mlp:
            if mixer and layer.norms > 1:
                normed = self.norm(x if self.style.parallel else y, width)
            fed = self._dense(normed, mlp) if isinstance(mlp, Mlp) else self._experts(normed, mlp)
            y = self._rejoin(y, fed, layer, width)
        return y

    def embedding(self, model: Model, *, checkpointed: bool) -> Tensor:
        """A table's gradient is dense. If tied, it is added to the one that the logits left."""
        self.operator = "embedding"
        table = self.weight(model.vocabulary * model.width)
        x = self.launch(Tensor(self.seq * model.width, table.size))

        def add_to_tied(grad: Tensor) -> list[Tensor]:
            own = self.launch(table.gradient(), grad)
            self.launch(own, own, table)
            # Without autocast the earlier gradient is a transposed view, so the sum is a third.
            if self.weight_size == self.matmul_size:
                self.hold(own, self.receive(table.gradient()))
            return []

        # Checkpoints keep the layers' arguments, among them a mask for each kind of attention.
        kinds = {block.window for block in model.attentions} if self.eager and checkpointed else ()
        masks = [self.launch(Tensor(self.seq**2, table.size)) for _ in kinds]
        if model.tied:
            self.record([], [x], add_to_tied, masks)
        else:
            self.record([table], [x], lambda grad: [self.launch(table.gradient(), grad)], masks)
        if model.learned_positions:
            positions = self.weight(model.learned_positions * model.width)
            x = self.fused([x, positions], x.like(), [])
        if self.style.scales_embedding:
            x = self.scale(x)
        return self.dropout(x, self.style.embedding_dropout)

    def loss(self, x: Tensor, model: Model) -> Tensor:
        """Cross-entropy in fp32 on every position's logits."""
        logits = self.linear(self.norm(x, model.width), model.head, "logits")
        self.operator = "loss"
        if self.style.caps_logits:
            logits = self.soft_cap(logits)
        wide = self.cast(logits, FP32)
        log_shares = self.softmax(wide, model.vocabulary, log=True)
        loss = self.reduce(log_shares, 1)
        self.events[-1] = self.events[-1]._replace(reads=())  # it reads only the labels' entries
        self.hold(logits, wide)
        return loss
