# Sparse Clusters for the real Griddly engine: the reference that the batched game is played against.
# Griddly's rewards are integers, so these are in hundredths. The ring is an object under the others. A box
# pushed at it is removed where it stands: in Griddly 1.6, moving and removing in one step leaves a ghost.
Version: "0.1"
Environment:
  Name: SparseClusters
  Player:
    AvatarObject: avatar
  Variables:
    - {Name: boxes, InitialValue: 8}
    - {Name: blue_left, InitialValue: 5}
    - {Name: red_left, InitialValue: 3}
    - {Name: blue_done, InitialValue: 0}
    - {Name: red_done, InitialValue: 0}
    - {Name: spiked, InitialValue: 0}
  Termination:
    Win:
      - eq: [boxes, 0]
    Lose:
      - eq: [spiked, 1]
  Levels:
    - |
      w w w w w w w w w w w w w
      w r r r r r r r r r r r w
      w r . 1 1 . . . 2 . 2 r w
      w r . . . 1 . . . . . r w
      w r . . a . . . . . 2 r w
      w r . . . . . . h . . r w
      w r . . . 1 . . . . b r w
      w r . . . . . 1 . . . r w
      w r r r r r r r r A/r r r w
      w w w w w w w w w w w w w

Actions:
  - Name: move
    Behaviours:
      - Src: {Object: [avatar, blue_box, red_box], Commands: [mov: _dest]}
        Dst: {Object: _empty}
      - Src: {Object: avatar, Commands: [mov: _dest]}
        Dst: {Object: ring}
      - Src: {Object: avatar, Commands: [reward: -100, set: [spiked, 1], remove: true]}
        Dst: {Object: spike}
      - Src: {Object: [blue_box, red_box], Commands: [reward: -100, set: [spiked, 1], change_to: broken_box]}
        Dst: {Object: spike}
      # The avatar follows a box unless it stayed, or became a block.
      - Src: {Object: avatar, Commands: [mov: _dest]}
        Dst: {Object: [blue_box, red_box], Commands: [cascade: _dest]}

      - Src: {Object: blue_box, Commands: [reward: -1, decr: boxes, decr: blue_left, remove: true]}
        Dst: {Object: ring}
      - Src:
          Object: blue_box
          Commands:
            - decr: boxes
            - decr: blue_left
            - add: [blue_done, 100]
            - eq: {Arguments: [blue_left, 0], Commands: [reward: blue_done]}
            - change_to: blue_block
        Dst: {Object: blue_block}

      - Src: {Object: red_box, Commands: [reward: -1, decr: boxes, decr: red_left, remove: true]}
        Dst: {Object: ring}
      - Src:
          Object: red_box
          Commands:
            - decr: boxes
            - decr: red_left
            - add: [red_done, 100]
            - eq: {Arguments: [red_left, 0], Commands: [reward: red_done]}
            - change_to: red_block
        Dst: {Object: red_block}

Objects:
  - {Name: wall, MapCharacter: "w", Z: 1}
  - {Name: blue_box, MapCharacter: "1", Z: 1}
  - {Name: red_box, MapCharacter: "2", Z: 1}
  - {Name: blue_block, MapCharacter: "a", Z: 1}
  - {Name: red_block, MapCharacter: "b", Z: 1}
  - {Name: spike, MapCharacter: "h", Z: 1}
  - {Name: avatar, MapCharacter: "A", Z: 1}
  - {Name: broken_box, MapCharacter: "x", Z: 1}
  - {Name: ring, MapCharacter: "r", Z: 0}
