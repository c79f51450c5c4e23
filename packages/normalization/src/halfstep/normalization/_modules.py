"""Drop-in subclasses of torch's norm modules."""

from torch import Tensor, nn

from halfstep.normalization._functional import layer_norm, rms_norm


class FusedLayerNorm(nn.LayerNorm):
    """``nn.LayerNorm`` on :func:`layer_norm`, with the same arguments and state_dict."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:  # nn.TransformerEncoder makes these in inference
            return super().forward(input)
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class FusedRMSNorm(nn.RMSNorm):
    """``nn.RMSNorm`` on :func:`rms_norm`, with the same arguments and state_dict."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_nested:
            return super().forward(x)
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)
