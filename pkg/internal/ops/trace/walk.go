package trace

import "slices"

func (b base) sees(hook Hook, p *Packet) bool {
	return b.hook == hook && b.table.serves(p.ipv6())
}

// Drops returns a verdict for each base chain on a hook that would drop p, or
// may. The marks that the rules set stay on p, for the next hook.
func (t *Tracer) Drops(hook Hook, p *Packet) []Verdict {
	var verdicts []Verdict
	// A nat chain can drop too. It sees only a first packet, and only until one rewrites that.
	translated := truthOf(p.Established || p.Discovery != 0)
	for _, b := range t.bases {
		if !b.sees(hook, p) || b.nat && translated == yes {
			continue
		}
		seen := p.seenBy(b)
		ends := b.walk(b.name, &seen, nil)
		if !b.nat { // NAT sets the marks of those
			p.mark, p.flow = seen.mark, seen.flow
		}
		v, stopped := b.verdict(ends, func(end ending) bool { return end.verb == drop || end.verb == untrack || end.verb == leave && b.drops })
		if stopped {
			v.Unsure = v.Unsure || b.nat && translated == unsure
			verdicts = append(verdicts, v)
		}
		if v, rewritten := b.verdict(ends, ending.rewrites); rewritten {
			translated = max(unsure, truthOf(!v.Unsure))
		}
	}
	return verdicts
}

// LocalDrops is Drops for both hooks of a packet that starts or ends in the namespace.
func (t *Tracer) LocalDrops(p *Packet) []Verdict {
	if p.FromHost {
		return append(t.Drops(Output, p), t.Drops(Postrouting, p)...)
	}
	return append(t.Drops(Prerouting, p), t.Drops(Input, p)...)
}

// DNAT returns the first rule of another program's that would redirect p, in the
// chains of a hook up to a priority, or nil.
func (t *Tracer) DNAT(hook Hook, p Packet, priority int32) *Verdict {
	return t.translate(hook, &p, func(b base) bool { return !b.table.Own && b.priority <= priority })
}

// NAT returns the rule that would rewrite the source of p in Postrouting, or its
// destination on another hook, or nil. The marks that the rules set stay on p.
func (t *Tracer) NAT(hook Hook, p *Packet) *Verdict {
	return t.translate(hook, p, func(base) bool { return true })
}

// translate prefers a rule that surely applies, and is unsure if another may come first.
func (t *Tracer) translate(hook Hook, p *Packet, counts func(base) bool) *Verdict {
	var possible *Verdict
	for _, b := range t.bases {
		if !b.nat || !b.sees(hook, p) || !counts(b) {
			continue
		}
		v, rewritten := b.verdict(b.walk(b.name, p, nil), ending.rewrites)
		if rewritten && !v.Unsure {
			v.Unsure = possible != nil
			return &v
		}
		if rewritten && possible == nil {
			possible = &v
		}
	}
	return possible
}

// verdict describes the last of ends that is wanted, if one is.
func (b base) verdict(ends []ending, wanted func(ending) bool) (v Verdict, found bool) {
	unsure := false
	for _, end := range ends {
		if !wanted(end) {
			unsure = true
			continue
		}
		v, found = Verdict{Table: b.table, Hook: b.hook, Path: end.path, Untracks: end.verb == untrack, To: end.target}, true
		if end.verb == leave {
			v.Path = []Place{{Chain: b.name}}
			if len(end.path) > 0 {
				v.Exit = end.path[0]
			}
		}
	}
	v.Unsure = unsure
	return v, found
}

// ending is how a walk through a chain ends: accept, drop, untrack, dnat, snat or leave.
type ending struct {
	action
	path []Place
}

func (e ending) rewrites() bool { return e.verb == dnat || e.verb == snat }

// maxDepth is the kernel's own limit on jumps.
const maxDepth = 16

// walk returns each way in which a chain may end for p, the latest of each verb.
// There are several only if a rule could not be judged.
func (b base) walk(chain string, p *Packet, path []Place) []ending {
	if len(path) > maxDepth {
		return []ending{{action{verb: accept}, path}, {action{verb: leave}, path}}
	}
	var ends []ending
	add := func(end ending) {
		ends = append(slices.DeleteFunc(ends, func(e ending) bool { return e.verb == end.verb }), end)
	}
	for _, r := range b.rules(chain) {
		matched, act := r.run(p)
		if matched == no || act.verb == carryOn {
			continue
		}
		goesOn := matched == unsure
		for _, end := range b.apply(act, matched, p, append(slices.Clone(path), r.Place)) {
			if end.verb == leave && act.verb == jump {
				goesOn = true
			} else {
				add(end)
			}
		}
		if !goesOn {
			return ends
		}
	}
	add(ending{action{verb: leave}, path})
	return ends
}

// apply returns the endings that one rule's action leads to.
func (b base) apply(act action, matched truth, p *Packet, path []Place) []ending {
	if act.verb == unknown {
		return []ending{{action{verb: accept}, path}, {action{verb: drop}, path}}
	}
	if act.verb != jump && act.verb != goTo {
		return []ending{{act, path}}
	}
	inner := *p
	ends := b.walk(act.target, &inner, path)
	if matched == yes {
		*p = inner
	} else {
		p.mark.unsure = p.mark.unsure || inner.mark != p.mark
		p.flow.mark.unsure = p.flow.mark.unsure || inner.flow.mark != p.flow.mark
		p.flow.missed = inner.flow.missed
	}
	return ends
}
