package config

import (
	"math"

	"github.com/tidwall/gjson"
)

// Bandwidth holds the limits on a container's traffic.
type Bandwidth struct {
	// Ingress is towards the container, and Egress from it.
	Ingress Limit `json:"ingress,omitzero"`
	Egress  Limit `json:"egress,omitzero"`
}

// Limit is a token bucket. The zero value is no limit.
type Limit struct {
	// Rate is in bytes a second.
	Rate uint64 `json:"rate"`
	// Burst is in bytes.
	Burst uint32 `json:"burst"`
}

// Rates and bursts are written in bits.
const (
	// Kubernetes lets a pod ask for 1 kbit/s to 1 Pbit/s.
	minRate, maxRate = 8, 1e15
	// Runtimes must send a burst, though pods name none. They send the largest
	// number of some type, of which this is the least. Taken at its word, it would
	// let 256 MiB or more pass before the limit began.
	unsetBurst = math.MaxInt32
	// burstsPerSecond makes the default burst 100 ms of the rate.
	burstsPerSecond = 10
)

func (p *parser) bandwidth(v gjson.Result) Bandwidth {
	f := p.object(v, "ingressRate", "ingressBurst", "egressRate", "egressBurst")
	return Bandwidth{Ingress: p.bucket(f["ingressRate"], f["ingressBurst"]), Egress: p.bucket(f["egressRate"], f["egressBurst"])}
}

func (p *parser) bucket(rateValue, burstValue gjson.Result) Limit {
	rate, burst := p.bits(rateValue), p.bits(burstValue)
	switch {
	case rate == 0 && burst != 0 && burst < unsetBurst:
		p.Invalid(burstValue, "has no rate beside it; add one, or remove the burst")
	case rate == 0:
	case rate < minRate || rate > maxRate:
		p.Invalid(rateValue, "is out of range; use %d to %d bits a second, or 0 for no limit", minRate, uint64(maxRate))
	default:
		if burst == 0 || burst >= unsetBurst {
			burst = min(rate/burstsPerSecond, unsetBurst)
		}
		return Limit{Rate: uint64(rate / 8), Burst: uint32(burst / 8)}
	}
	return Limit{}
}

// bits reads a count that may not fit an int.
func (p *parser) bits(v gjson.Result) float64 {
	if !p.Is(v, v.Type == gjson.Number && v.Num == math.Trunc(v.Num) && v.Num >= 0, "a whole number of bits, without quotes, such as 4000000") {
		return 0
	}
	return v.Num
}
